"""The largest error of tiled networks against plain PyTorch, in float64."""

import warnings
from collections import Counter

from benchmarks.measuring import Options, Targets, run_parts, table_head, table_row
from gigatrain import UnsupportedModel
from gigatrain.engine import oracle
from tests.support.zoo import ZOO, Entry, timm_model

TIMM = """
resnet10t seresnet18 ecaresnet26t resnetblur18 resnest14d res2net50_48w_2s skresnet18 resnetv2_18
nf_resnet26 gcresnext26ts tresnet_m legacy_seresnet18 regnetx_002 regnetz_005 cs3darknet_focus_s
cspresnet50 dla34 dpn48b ese_vovnet19b_dw selecsls42 repvgg_a0 gernet_s hgnetv2_b0 legacy_xception
mobilenetv1_100 mobilenetv2_035 mobilenetv3_small_050 mobilenetv4_conv_small_035 mnasnet_small
lcnet_035 tinynet_e mixnet_s ghostnet_050 repghostnet_050 rexnet_100 hardcorenas_a mobileone_s0
test_efficientnet_gn test_efficientnet_evos convnext_zepto_rms inception_next_atto starnet_s050
fasternet_t0 focalnet_tiny_srf mambaout_femto poolformerv2_s12 repvit_m0_9 hrnet_w18_small
edgenext_xx_small mobilevit_xxs
""".split()


def judge(entry: Entry, training: bool, narrow: bool) -> tuple[str, str]:
    """The verdict, and the table's cell."""
    model, inputs = entry.make(narrow=narrow, training=training)
    try:
        comparison = oracle.compare(model, inputs, tile=entry.tile)
    except UnsupportedModel as refusal:
        return "refused", str(refusal)
    plan = comparison.plan
    assert plan and any(min(sweep.grid) > 1 for sweep in plan.sweeps), "too few tiles"
    gradients = [d for d in comparison.differences if d.kind == "gradients"]
    assert sum(d.negligible for d in gradients) < 0.6 * len(gradients), "too few live gradients"
    cell = f"{comparison.error:.0e}" + " (own rule)" * plan.own_rules
    if comparison.error > oracle.TOLERANCE:
        return "wrong", f"**{cell}** in {comparison.worst().name}"
    if plan.gathered:
        return "exact, with a gather", f"{cell}; gathers for {plan.gathered[0].split('`')[1]}"
    return "exact", cell


def table(entries: dict[str, Entry], narrow: bool = False) -> Targets:
    table_head("network", "train", "eval")
    counts: Counter[str] = Counter()
    for name, entry in entries.items():
        verdicts, cells = zip(*(judge(entry, mode, narrow) for mode in (True, False)), strict=True)
        counts[max(verdicts)] += 1  # in alphabetical order, the worst is last
        table_row(name, *cells)
    print("\n" + ", ".join(f"{count} {verdict}" for verdict, count in sorted(counts.items())))
    yield "no network is wrong", not counts["wrong"]


def zoo(options: Options) -> Targets:
    """The networks of tests/support/zoo.py, at full width."""
    return table(options.cases(ZOO, {"toy": ZOO["torchvision ResNet-50"]}), narrow=options.toy)


def timm(options: Options) -> Targets:
    """One small member of each of 50 timm families."""
    names = options.cases({name: name for name in TIMM}, {"toy": "test_efficientnet_gn"})
    return table({name: Entry(timm_model(name), (2, 3, 96, 128), 64) for name in names.values()})


def main(arguments: list[str]) -> int:
    warnings.simplefilter("ignore")
    return run_parts(arguments, __doc__, zoo, timm)
