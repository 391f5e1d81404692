"""Other people's networks, unmodified. `narrow` gives a version that is quick enough for CI."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn
from torchvision import models as tv

from tests.support.exact import Fn, liven, picture


@dataclass
class Entry:
    build: Callable[[bool], nn.Module]
    shape: tuple[int, ...] = (2, 3, 101, 139)
    tile: int = 56
    more_inputs: Callable = lambda x: ()
    gathers: bool = False

    def make(self, narrow, training):
        torch.manual_seed(0)
        x = picture(*self.shape)
        inputs = (x, *self.more_inputs(x))
        return liven(self.build(narrow), *(t.detach() for t in inputs)).train(training), inputs


def timm_model(name, **narrower):
    def build(narrow):
        import timm

        return timm.create_model(name, num_classes=5, **(narrower if narrow else {}))

    return build


def smp_model(name):
    def build(narrow):
        import segmentation_models_pytorch as smp

        thin = {"decoder_channels": (8, 8, 4)} if name != "FPN" else {}
        thin = thin | {"encoder_depth": 3} if narrow and thin else {}
        return getattr(smp, name)("resnet18", encoder_weights=None, classes=2, **thin)

    return build


def monai_model(name, full, narrow_options):
    def build(narrow):
        from monai.networks import nets

        options = full | (narrow_options if narrow else {})
        return getattr(nets, name)(spatial_dims=3, in_channels=1, out_channels=2, **options)

    return build


def nnunet(narrow):
    from dynamic_network_architectures.architectures.unet import PlainConvUNet

    widths = [3, 4, 6] if narrow else [32, 64, 128, 256]
    strides = [1, (1, 2, 2), 2, 2][: len(widths)]
    return PlainConvUNet(
        1, len(widths), widths, nn.Conv3d, 3, strides, 2, 2, 2,
        conv_bias=True, norm_op=nn.InstanceNorm3d, norm_op_kwargs={"affine": True},
        nonlin=nn.LeakyReLU, nonlin_kwargs={"inplace": True}, deep_supervision=True,
    )  # fmt: skip


class UNet3d(nn.Module):
    def __init__(self, widths, norm=nn.Identity, dropout=0.0, classes=2):
        super().__init__()

        def block(a, b):
            return nn.Sequential(
                *(nn.Conv3d(a, b, 3, padding=1), norm(b), nn.ReLU(inplace=True)),
                *(nn.Conv3d(b, b, 3, padding=1), norm(b), nn.ReLU(inplace=True)),
                nn.Dropout(dropout),
            )

        self.down = nn.ModuleList(map(block, (1, *widths), widths))
        self.up = nn.ModuleList(
            map(partial(nn.ConvTranspose3d, kernel_size=2, stride=2), widths[1:], widths)
        )
        self.merge = nn.ModuleList(block(2 * width, width) for width in widths[:-1])
        self.head = nn.Conv3d(widths[0], classes, 1)

    def forward(self, x):
        skips = [self.down[0](x)]
        for block in self.down[1:]:
            skips.append(block(F.max_pool3d(skips[-1], 2, ceil_mode=True)))
        x = skips.pop()
        for up, merge, skip in reversed(list(zip(self.up, self.merge, skips, strict=True))):
            d, h, w = skip.shape[2:]
            x = merge(torch.cat([up(x)[..., :d, :h, :w], skip], 1))
        return self.head(x)


def dice_and_cross_entropy(m, x, labels):
    logits = m.net(x)
    p = logits.softmax(1)
    t = F.one_hot(labels, p.shape[1]).movedim(-1, 1).to(p.dtype)
    dims = tuple(range(2, p.ndim))
    dice = (2 * (p * t).sum(dims) + 1) / (p.sum(dims) + t.sum(dims) + 1)
    return F.cross_entropy(logits, labels) + 1 - dice.mean()


def generator(width, blocks):
    def stage(*layers):
        return [*layers, nn.InstanceNorm2d(layers[-1].out_channels), nn.ReLU(True)]

    def residual(c):
        halves = [stage(nn.ReflectionPad2d(1), nn.Conv2d(c, c, 3)) for _ in range(2)]
        return Fn(lambda m, x: x + m.body(x), body=nn.Sequential(*halves[0], *halves[1][:-1]))

    return nn.Sequential(
        *stage(nn.ReflectionPad2d(3), nn.Conv2d(3, width, 7)),
        *stage(nn.Conv2d(width, 2 * width, 3, 2, 1)),
        *stage(nn.Conv2d(2 * width, 4 * width, 3, 2, 1)),
        *(residual(4 * width) for _ in range(blocks)),
        *stage(nn.ConvTranspose2d(4 * width, 2 * width, 3, 2, 1, 1)),
        *stage(nn.ConvTranspose2d(2 * width, width, 3, 2, 1, 1)),
        *(nn.ReflectionPad2d(3), nn.Conv2d(width, 3, 7), nn.Tanh()),
    )


def patch_gan(width):
    layers = [nn.Conv2d(3, width, 4, 2, 1), nn.LeakyReLU(0.2, True)]
    for a, stride in ((width, 2), (2 * width, 2), (4 * width, 1)):
        layers += [
            nn.Conv2d(a, 2 * a, 4, stride, 1),
            nn.InstanceNorm2d(2 * a),
            nn.LeakyReLU(0.2, True),
        ]
    return nn.Sequential(*layers, nn.Conv2d(8 * width, 1, 4, 1, 1))


def cycle_gan(width, blocks):
    def step(m, a, b):
        def score(critic, image, real):
            verdict = critic(image)
            return F.mse_loss(verdict, torch.full_like(verdict, real))

        fake_b, fake_a = m.to_b(a), m.to_a(b)
        cycle = F.l1_loss(m.to_a(fake_b), a) + F.l1_loss(m.to_b(fake_a), b)
        fooling = score(m.judge_b, fake_b, 1) + score(m.judge_a, fake_a, 1)
        judging = score(m.judge_a, a, 1) + score(m.judge_a, fake_a.detach(), 0)
        judging += score(m.judge_b, b, 1) + score(m.judge_b, fake_b.detach(), 0)
        return 10 * cycle + fooling, judging / 2

    generators = {name: generator(width, blocks) for name in ("to_a", "to_b")}
    return Fn(step, **generators, judge_a=patch_gan(width), judge_b=patch_gan(width))


def autoencoder(narrow):
    c = 4 if narrow else 32
    net = nn.Sequential(
        *(nn.Conv2d(1, c, (3, 5), (2, 1), (1, 2)), nn.BatchNorm2d(c), nn.ELU()),
        *(nn.Conv2d(c, c, (4, 2), (2, 1), (1, 0)), nn.ELU()),
        *(nn.Conv2d(c, 2 * c, (4, 16), (4, 16)), nn.Tanh()),
        *(nn.ConvTranspose2d(2 * c, c, (4, 16), (4, 16)), nn.ELU()),
        nn.Upsample((31, 150), mode="bilinear"),
        *(nn.ConvTranspose2d(c, c, (4, 2), (2, 1), (1, 0)), nn.ELU()),
        nn.Upsample((101, 139), mode="bicubic"),
        nn.Conv2d(c, 1, (3, 5), padding=(1, 2)),
    )
    return Fn(lambda m, x: F.mse_loss(m.net(x), x), net=net)


def resnet(block, **options):
    return tv.ResNet(block, [1, 1, 1, 1], num_classes=5, **options)


def vgg(narrow):
    if not narrow:
        return tv.vgg11_bn(num_classes=5)
    net = tv.VGG.__new__(tv.VGG)
    nn.Module.__init__(net)
    net.features, net.avgpool = (
        tv.vgg.make_layers([4, "M", 8, "M", 8, "M"], True),
        nn.AdaptiveAvgPool2d(7),
    )
    net.classifier = nn.Sequential(
        nn.Linear(8 * 49, 16), nn.ReLU(True), nn.Dropout(), nn.Linear(16, 5)
    )
    return net


def convnext(narrow):
    stages = [tv.convnext.CNBlockConfig(8, 16, 2), tv.convnext.CNBlockConfig(16, None, 2)]
    return tv.ConvNeXt(stages, 0.1, num_classes=5) if narrow else tv.convnext_tiny(num_classes=5)


def efficientnet(narrow):
    config = tv.efficientnet.MBConvConfig
    stages = [config(1, 3, 1, 8, 8, 1), config(2, 5, 2, 8, 16, 2)]
    return (
        tv.EfficientNet(stages, 0.2, num_classes=5) if narrow else tv.efficientnet_b0(num_classes=5)
    )


def regnet(narrow):
    params = tv.regnet.BlockParams([1, 2], [8, 16], [4, 4], [1, 1], [2, 2], se_ratio=0.25)
    return (
        tv.RegNet(params, num_classes=5, stem_width=8)
        if narrow
        else tv.regnet_y_400mf(num_classes=5)
    )


def segmenter(name):
    def build(narrow):
        if not narrow:
            return getattr(tv.segmentation, f"{name}_resnet50")(
                weights_backbone=None, num_classes=3
            )
        dilated = resnet(tv.resnet.Bottleneck, replace_stride_with_dilation=[False, True, True])
        body = tv._utils.IntermediateLayerGetter(dilated, {"layer1": "out"})
        if name == "fcn":
            return tv.segmentation.FCN(body, tv.segmentation.fcn.FCNHead(256, 3))
        head = tv.segmentation.deeplabv3.DeepLabHead(256, 3, (2, 5))
        return tv.segmentation.DeepLabV3(body, head)

    return build


VOLUME = {"shape": (1, 1, 24, 32, 40), "tile": 16}
EVEN = {"shape": (2, 3, 96, 160), "tile": 56}  # these insist on multiples of their stride

ZOO = {
    "torchvision ResNet-50": Entry(lambda n: resnet(tv.resnet.BasicBlock) if n else tv.resnet50()),
    "torchvision ResNeXt-50": Entry(
        lambda n: (
            resnet(tv.resnet.Bottleneck, groups=2, width_per_group=4) if n else tv.resnext50_32x4d()
        )
    ),
    "torchvision DenseNet-121": Entry(
        lambda n: tv.DenseNet(4, (3, 3), 8) if n else tv.densenet121()
    ),
    "torchvision VGG-11-BN": Entry(vgg, gathers=True),
    "torchvision ConvNeXt-T": Entry(convnext),
    "torchvision EfficientNet-B0": Entry(efficientnet),
    "torchvision MobileNetV3-L": Entry(
        lambda n: tv.mobilenet_v3_small(width_mult=0.25) if n else tv.mobilenet_v3_large()
    ),
    "torchvision RegNetY-400MF": Entry(regnet),
    "torchvision Inception v3": Entry(
        lambda n: tv.inception_v3(init_weights=False, transform_input=True), (2, 3, 301, 331), 170
    ),
    "torchvision FCN": Entry(segmenter("fcn")),
    "torchvision DeepLabV3": Entry(segmenter("deeplabv3"), (2, 3, 69, 83), 44),
    "timm BiT-50": Entry(timm_model("resnetv2_50x1_bit", channels=(128,) * 4)),
    "timm ConvNeXt V2": Entry(
        timm_model("convnextv2_atto", depths=(1, 1, 1, 1), dims=(8, 8, 16, 16))
    ),
    "timm tf_efficientnet_b0": Entry(
        lambda n: timm_model("test_efficientnet" if n else "tf_efficientnet_b0", pad_type="same")(n)
    ),
    "timm NFNet": Entry(lambda n: timm_model("test_nfnet" if n else "dm_nfnet_f0")(n)),
    "smp Unet": Entry(smp_model("Unet"), **EVEN),
    "smp FPN": Entry(smp_model("FPN"), **EVEN),
    "smp Unet++": Entry(smp_model("UnetPlusPlus"), **EVEN),
    "MONAI UNet": Entry(
        monai_model(
            "UNet",
            {"channels": (16, 32, 64, 128), "strides": (2, 2, 2), "num_res_units": 2},
            {"channels": (2, 4, 4, 8)},
        ),
        **VOLUME,
    ),
    "MONAI BasicUNet": Entry(
        monai_model("BasicUNet", {}, {"features": (2, 2, 4, 4, 4, 2)}), (1, 1, 33, 35, 41), 21
    ),
    "MONAI DynUNet": Entry(
        monai_model(
            "DynUNet",
            {
                "kernel_size": [3] * 4,
                "strides": [1, 2, 2, 2],
                "upsample_kernel_size": [2] * 3,
                "deep_supervision": True,
                "res_block": True,
            },
            {"filters": (2, 4, 4, 8)},
        ),
        **VOLUME,
    ),
    "MONAI SegResNet": Entry(
        monai_model("SegResNet", {"dropout_prob": 0.2}, {"blocks_down": (1, 1), "blocks_up": (1,)}),
        **VOLUME,
    ),
    "MONAI DenseNet121": Entry(
        monai_model(
            "DenseNet121", {}, {"init_features": 4, "growth_rate": 2, "block_config": (2, 2)}
        ),
        (2, 1, 65, 67, 71),
        40,
    ),
    "nnU-Net PlainConvUNet": Entry(nnunet, **VOLUME),
    "3D U-Net, dropout and Dice loss": Entry(
        lambda n: Fn(
            dice_and_cross_entropy,
            net=UNet3d((2, 4, 4) if n else (16, 32, 64, 128), nn.InstanceNorm3d, 0.2),
        ),
        (1, 1, 21, 27, 33),
        14,
        lambda x: ((x.detach()[:, 0] > 0).long(),),
    ),
    "CycleGAN step": Entry(
        lambda n: cycle_gan(2, 1) if n else cycle_gan(64, 9),
        (1, 3, 44, 60),
        24,
        lambda x: (picture(1, 3, 52, 40, seed=1),),
    ),
    "Autoencoder, uneven kernels": Entry(autoencoder, (2, 1, 101, 139), 40),
}
