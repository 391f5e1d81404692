"""Each command's arguments and help."""

from pathlib import Path
from typing import Annotated, Literal

import typer
from typer import Argument, Option

app = typer.Typer(
    name="gigatrain",
    help="Train PyTorch networks on medical images that are too large for a GPU, tile by tile.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

ConfigFile = Annotated[Path, Argument(metavar="CONFIG", help="The config, a YAML file.")]
Overrides = Annotated[
    list[str] | None, Argument(metavar="[KEY=VALUE]...", help="Overrides, like train.epochs=5.")
]
Budget = Annotated[
    str | None,
    Option("--memory", help="The GPU's or CPU's budget, like 24GB. Default: part of what is free."),
]
TrustCode = Annotated[
    bool, Option("--trust-code", help="Allow the run to import the Python code that it names.")
]
Devices = Annotated[
    int | None, Option(min=1, help="The number of GPUs to use, or of processes on a CPU.")
]
PerImage = Annotated[int | None, Option(min=1, help="The number of devices that share each image.")]
Mirror = Annotated[
    bool | None,
    Option(
        "--mirror/--no-mirror",
        help="Segmentation: average over the flips used in training. Default: only for nnU-Net.",
    ),
]
Windows = Annotated[
    bool,
    Option("--windows", help="Segmentation, translation: use sliding windows of the crop size."),
]
Whole = Annotated[
    bool,
    Option("--whole", help="Segmentation, translation: predict whole, without sliding windows."),
]
MinSize = Annotated[
    float, Option(min=0, help="Segmentation: drop components under this many mL (in 2D, mm²).")
]
Largest = Annotated[
    bool, Option("--largest", help="Segmentation: keep only each class's largest component.")
]


def _examples(*lines: str) -> str:
    return "\b\nExamples:\n" + "\n".join(f"  gigatrain {line}" for line in lines)


def _show_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"gigatrain {version('gigatrain')}")
        raise typer.Exit


@app.callback(epilog=_examples("demo", "init slides.csv", "fit config.yaml", "predict slide.svs"))
def options(
    version: Annotated[
        bool, Option("--version", help="Show the version.", callback=_show_version, is_eager=True)
    ] = False,
) -> None:
    pass


@app.command(
    epilog=_examples(
        "init slides.csv",
        "init scans/ --output scans.yaml",
        "init clinical.csv --features pt_files data.label=subtype",
    )
)
def init(
    source: Annotated[Path, Argument(metavar="TABLE_OR_FOLDER")],
    overrides: Overrides = None,
    features: Annotated[
        Path | None, Option(help="A folder with a feature file for each row of the table.")
    ] = None,
    output: Annotated[Path, Option(help="The config to write.")] = Path("config.yaml"),
) -> None:
    """Write a config for a table or a folder of images."""
    from gigatrain.commands.init import command as starting

    starting.init(source, output, features, overrides or ())


@app.command(epilog=_examples("check config.yaml", "check config.yaml data.mpp=2 --quick"))
def check(
    config: ConfigFile,
    overrides: Overrides = None,
    output: Annotated[
        Path | None, Option(help="The folder for thumbnails. Default: checks/CONFIG_NAME.")
    ] = None,
    quick: Annotated[bool, Option("--quick", help="Decode only some tiles of each file.")] = False,
) -> None:
    """List every problem in the data, and draw what the network will see."""
    from gigatrain.config.files import load_config

    settings = load_config(config, overrides or ())
    from gigatrain.commands import check as checking

    checking.check(settings, output or Path("checks", config.stem), quick)


@app.command(
    epilog=_examples(
        "fit config.yaml train.epochs=20 memory.device=10GB",
        "fit config.yaml data.folds=5 data.fold=all",
        "fit config.yaml --devices 4 --devices-per-image 4",
    )
)
def fit(
    config: ConfigFile,
    overrides: Overrides = None,
    devices: Devices = None,
    devices_per_image: PerImage = None,
) -> None:
    """Train a model, or resume its run from the last checkpoint."""
    from gigatrain.config.files import load_config
    from gigatrain.distributed import launch

    settings, per_image = load_config(config, overrides or ()), devices_per_image or 1
    count = launch.process_count(devices, devices_per_image)
    launch.check_occupied(settings.train.images_per_step, count, per_image)
    launch.launch(count)
    from gigatrain.commands import fit as training
    from gigatrain.distributed.joining import joined

    with joined(per_image) as job:
        training.fit(settings, job)


@app.command(
    epilog=_examples("predict slide.svs", "predict new_slides/ --model runs/config --devices 2")
)
def predict(
    images: Annotated[list[Path], Argument(metavar="IMAGE...", help="Files, folders or tables.")],
    model: Annotated[
        list[Path] | None,
        Option(help="A run or nnU-Net folder. Repeat for an ensemble. Default: the run in runs/."),
    ] = None,
    output: Annotated[Path, Option(help="The folder for the results.")] = Path("predictions"),
    memory: Budget = None,
    host_memory: Annotated[
        str | None, Option(help="The RAM budget for feature maps. The rest go to $TMPDIR.")
    ] = None,
    source_mpp: Annotated[float | None, Option(help="The files' resolution, in µm/pixel.")] = None,
    source_spacing: Annotated[
        str | None, Option(help="The files' spacing in mm, like 0.1 or 2.5x0.7x0.7.")
    ] = None,
    foreground: Annotated[
        str | None, Option(help="Tissue masks, if training used some, like masks/{stem}.png.")
    ] = None,
    table_only: Annotated[
        bool, Option("--table-only", help="Write only predictions.csv: no maps, masks or previews.")
    ] = False,
    probabilities: Annotated[
        bool, Option("--probabilities", help="Segmentation: also write probability maps.")
    ] = False,
    mirror: Mirror = None,
    windows: Windows = False,
    whole: Whole = False,
    min_size: MinSize = 0,
    largest: Largest = False,
    devices: Devices = None,
    devices_per_image: PerImage = None,
    trust_code: TrustCode = False,
) -> None:
    """Predict images with a trained model. Images that are already done are skipped."""
    from gigatrain.distributed import launch
    from gigatrain.errors import Error
    from gigatrain.units import parse_spacing

    count = launch.process_count(devices, devices_per_image)
    spacing = parse_spacing(source_spacing) if source_spacing else None
    launch.launch(count)
    from gigatrain.commands import predict as predicting
    from gigatrain.distributed.joining import joined
    from gigatrain.infer.finding import Stated, find_cases
    from gigatrain.infer.flags import MaskFlags
    from gigatrain.store.run import Run, members_of

    runs = members_of(list(map(Run.open, model)) if model else [Run.only()])
    cases = find_cases(images, runs[0], output, Stated(source_mpp, spacing, foreground))
    masks = MaskFlags(probabilities, mirror, windows, min_size, largest, whole=whole)
    options = predicting.Options(memory, host_memory, table_only, trust_code, masks)
    with joined(devices_per_image or launch.sharing(count, len(cases))) as job:
        if not (failures := predicting.predict(runs, cases, output, options, job)):
            print(f"Results are in {output}")
    if failures and (total := sum(len(case.images) for case in cases)) == 1:
        raise typer.Exit(1)  # its error has been printed already
    if failures:
        raise Error(f"{failures} of {total} images failed. See {output / 'predictions.csv'}.")


@app.command(
    epilog=_examples(
        "embed slides/ --model uni2-h --output features",
        "embed slides.csv --model facebook/dinov2-small --patch 256 --mpp 0.5 --output features",
        "embed slides/ --model runs/config --output features --devices 4",
    )
)
def embed(
    images: Annotated[list[Path], Argument(metavar="IMAGE...", help="Files, folders or tables.")],
    model: Annotated[str, Option(help="An encoder, named as in model.name, or a run folder.")],
    output: Annotated[Path, Option(help="The folder for the h5 files.")],
    patch: Annotated[
        int | None, Option(min=1, help="A patch's side in pixels. Default: the encoder's.")
    ] = None,
    mpp: Annotated[
        float | None,
        Option(help="Read at this many µm/pixel. Default: the preset's, or the slides' median."),
    ] = None,
    precision: Annotated[
        Literal["auto", "fp32", "bf16", "fp16"] | None,
        Option(help="auto is bf16 on a GPU that has it, or else fp32. Default: a run's, or auto."),
    ] = None,
    memory: Budget = None,
    source_mpp: Annotated[float | None, Option(help="The files' resolution, in µm/pixel.")] = None,
    foreground: Annotated[
        str | None, Option(help="Your own tissue masks, such as masks/{stem}.png.")
    ] = None,
    devices: Devices = None,
    devices_per_image: PerImage = None,
    trust_code: TrustCode = False,
) -> None:
    """Write each image's patch features to an h5 file. Finished images are skipped."""
    from gigatrain.distributed import launch
    from gigatrain.errors import Error

    launch.launch(count := launch.process_count(devices, devices_per_image))
    from gigatrain.commands import embed as embedding
    from gigatrain.data.cases import parts_of
    from gigatrain.distributed.joining import joined
    from gigatrain.infer.embedders import Settings
    from gigatrain.infer.finding import Stated, find_cases

    settings = Settings(model, patch, mpp, precision, memory, bool(foreground), trust_code)
    cases = parts_of(find_cases(images, settings.run, output, Stated(source_mpp, None, foreground)))
    with joined(devices_per_image or launch.sharing(count, len(cases))) as job:
        if not (failures := embedding.embed(settings, cases, output, job)):
            print(f"The features are in {output}")
    if failures:
        raise Error(f"{failures} of {len(cases)} images failed. See above.")


@app.command(epilog=_examples("export runs/config --output exported"))
def export(
    run: Annotated[Path, Argument(metavar="RUN", help="A run folder, or one fold of it.")],
    output: Annotated[Path, Option(help="The folder for model.pt2, model.json and encoder/.")],
    trust_code: TrustCode = False,
) -> None:
    """Write a model for plain PyTorch, and its tuned encoder for timm or transformers."""
    from gigatrain.commands.export import command

    command.export(run, output, trust_code)


@app.command(
    epilog=_examples(
        "evaluate runs/config",
        "evaluate runs/config --data outside.csv --by site",
        "evaluate runs/config --against runs/baseline",
    )
)
def evaluate(
    run: Annotated[str | None, Argument(metavar="[RUN]", help="A run folder.")] = None,
    overrides: Overrides = None,
    model: Annotated[
        list[Path] | None, Option(help="Another run folder, to form an ensemble.")
    ] = None,
    against: Annotated[
        list[Path] | None, Option(help="A run to compare with. Repeat for an ensemble.")
    ] = None,
    by: Annotated[
        list[str] | None, Option(help="Also score the subgroups of this column, such as site.")
    ] = None,
    data: Annotated[Path | None, Option(help="Another table, with the same columns.")] = None,
    split: Annotated[
        Literal["train", "val", "test"] | None,
        Option(help="The split to score. Default: test, or else val. With --data, every row."),
    ] = None,
    output: Annotated[
        Path | None, Option(help="The results folder. Default: under RUN/evaluation.")
    ] = None,
    mirror: Mirror = None,
    windows: Windows = False,
    whole: Whole = False,
    min_size: MinSize = 0,
    largest: Largest = False,
    tolerance: Annotated[float, Option(min=0, help="The surface Dice's tolerance, in mm.")] = 1,
    devices: Devices = None,
    devices_per_image: PerImage = None,
    trust_code: TrustCode = False,
) -> None:
    """Score a run, with bootstrap intervals and a row for each case."""
    from gigatrain.distributed import launch
    from gigatrain.errors import Error

    runs, settings = model or [], overrides or []
    if run and "=" in run and runs and not Path(run).exists():
        settings = [run, *settings]
    elif run:
        runs = [Path(run), *runs]
    if not runs:
        raise Error("Name a run folder, as in: gigatrain evaluate runs/config")
    if other := next((text for text in settings if "=" not in text and Path(text).is_dir()), None):
        raise Error(f"Write --against {other} to compare, or --model {other} for an ensemble.")
    launch.launch(launch.process_count(devices, devices_per_image))
    from gigatrain.commands import evaluate as scoring
    from gigatrain.distributed.joining import joined
    from gigatrain.infer.flags import MaskFlags

    with joined(devices_per_image or 1) as job:
        masks = MaskFlags(False, mirror, windows, min_size, largest, tolerance, whole)
        options = scoring.Options(
            data, split, settings, output, by or (), against or (), trust_code, masks
        )
        scoring.evaluate(runs, options, job)


@app.command(
    epilog=_examples(
        "estimate-memory config.yaml --probe",
        "estimate-memory --model resnet50 --size 80000x60000 --memory 24GB",
        "estimate-memory --model resnet50 --size 80000x60000 --tissue 0.15 --card h100",
    )
)
def estimate_memory(
    config: Annotated[
        str | None, Argument(metavar="[CONFIG]", help="The config, a YAML file.")
    ] = None,
    overrides: Overrides = None,
    model: Annotated[str | None, Option(help="A model's name, or a run folder.")] = None,
    size: Annotated[str | None, Option(help="The image size, as HxW or DxHxW.")] = None,
    batch: Annotated[int, Option(min=1, help="The batch size, with --size.")] = 1,
    channels: Annotated[
        int | None, Option(min=1, help="The image's channels. Default: 3, or 1 for a volume.")
    ] = None,
    tissue: Annotated[
        float | None, Option(help="The fraction of the image that is not background, such as 0.15.")
    ] = None,
    memory: Budget = None,
    device: Annotated[
        Literal["cpu", "cuda"] | None,
        Option(help="Plan for this kind of device, even if this machine has none."),
    ] = None,
    card: Annotated[
        str | None, Option(help="Plan for this GPU, such as h100, and estimate its times.")
    ] = None,
    probe: Annotated[
        bool, Option("--probe", help="Time a small step on this machine, and scale it up.")
    ] = False,
    devices: Annotated[int | None, Option(min=1, help="Plan for this many GPUs.")] = None,
    devices_per_image: Annotated[
        int | None, Option(min=1, help="The number of GPUs that share each image. Default: all.")
    ] = None,
    trust_code: TrustCode = False,
    json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Estimate the memory and time of training, with and without tiles.

    With no arguments, show this machine's devices and what they can hold.
    """
    from gigatrain.commands.estimate import command, text
    from gigatrain.commands.estimate.request import Request

    given = [config, *(overrides or ())] if config else []
    path = (
        Path(given.pop(0)) if given and ("=" not in given[0] or Path(given[0]).exists()) else None
    )
    request = Request(
        config=path,
        overrides=given,
        model=model,
        size=size,
        batch=batch,
        channels=channels,
        tissue=tissue,
        memory=memory,
        device=device,
        card=card,
        probe=probe,
        trust_code=trust_code,
        devices=devices or 1,
        per_image=devices_per_image or devices or 1,
    )
    result = command.estimate(request)
    print(text.as_json(result) if json else text.as_text(result))


@app.command(epilog=_examples("verify config.yaml"))
def verify(config: ConfigFile, overrides: Overrides = None) -> None:
    """Check that tiling gives plain PyTorch's results, for your model on a crop of your data."""
    from gigatrain.config.files import load_config

    settings = load_config(config, overrides or ())
    from gigatrain.commands.verify import command as verifying

    verifying.verify(settings)


@app.command(epilog=_examples("demo", "demo --task segmentation"))
def demo(
    folder: Annotated[
        Path | None, Argument(metavar="[DIR]", help="The folder to write. Default: demo.")
    ] = None,
    overrides: Overrides = None,
    task: Annotated[
        Literal["classification", "regression", "segmentation", "translation"],
        Option(help="The task to train."),
    ] = "classification",
) -> None:
    """Make synthetic slides and their config, train on them, and predict."""
    from gigatrain.commands.demo import command as showing

    if folder and "=" in str(folder):
        folder, overrides = None, [str(folder), *(overrides or ())]
    showing.demo(folder or Path("demo"), task, overrides or ())
