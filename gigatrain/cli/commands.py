"""Each command's arguments and help."""

from pathlib import Path
from typing import Annotated, Literal

import typer
from typer import Argument, Option

app = typer.Typer(
    name="gigatrain",
    help="Train ordinary PyTorch CNNs on medical images too large for a GPU, exactly.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

ConfigFile = Annotated[Path, Argument(metavar="CONFIG", help="A YAML file.")]
Overrides = Annotated[
    list[str] | None, Argument(metavar="[KEY=VALUE]...", help="Such as train.epochs=5.")
]
Budget = Annotated[
    str | None,
    Option("--memory", help="The device's budget, such as 24GB. Default: a share of what is free."),
]
TrustCode = Annotated[
    bool, Option("--trust-code", help="Let the run import a Python file that it names.")
]


@app.command()
def fit(config: ConfigFile, overrides: Overrides = None) -> None:
    """Train a model on the images of a table."""
    from gigatrain.config.files import load_config

    settings = load_config(config, overrides or ())
    from gigatrain.runs import fit as training

    best = training.best(training.fit(settings))
    print(f"Best: {training.describe(best)}\nThe model is in {settings.output}")


@app.command()
def predict(
    images: Annotated[list[Path], Argument(metavar="IMAGE...")],
    model: Annotated[
        Path | None, Option(help="A run folder. Default: the only one under runs/.")
    ] = None,
    output: Annotated[Path, Option(help="The folder for the results.")] = Path("predictions"),
    memory: Budget = None,
    source_mpp: Annotated[float | None, Option(help="The files' true µm per pixel.")] = None,
    foreground: Annotated[
        str | None, Option(help="The masks, if the model was trained with some: masks/{stem}.png.")
    ] = None,
    trust_code: TrustCode = False,
) -> None:
    """Write probabilities and a heatmap for each image."""
    from gigatrain.errors import Error
    from gigatrain.runs.folder import only_run
    from gigatrain.runs.predict import predict_files
    from gigatrain.runs.trained import load

    trained = load(model or only_run(), memory=memory, trust_code=trust_code)
    if failures := predict_files(trained, images, output, source_mpp, foreground):
        if len(images) == 1:
            raise typer.Exit(1)  # it has been named already
        raise Error(f"{failures} of {len(images)} images failed. See {output / 'predictions.csv'}.")
    print(f"Results are in {output}")


@app.command()
def estimate_memory(
    config: Annotated[str | None, Argument(metavar="[CONFIG]", help="A YAML file.")] = None,
    overrides: Overrides = None,
    model: Annotated[str | None, Option(help="A model's name, or a run folder.")] = None,
    size: Annotated[str | None, Option(help="The image's pixels, as HxW or DxHxW.")] = None,
    memory: Budget = None,
    device: Annotated[
        Literal["cpu", "cuda"] | None,
        Option(help="Plan for this kind, even if there is none here."),
    ] = None,
    probe: Annotated[
        bool, Option("--probe", help="Measure the speed here, and give times.")
    ] = False,
    trust_code: TrustCode = False,
    json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Show the plan of a training step and its memory, beside the untiled need.

    With no arguments, show this machine's devices and what they can hold.
    """
    from gigatrain.runs import estimate, estimate_text

    given = [config, *(overrides or ())] if config else []
    path = (
        Path(given.pop(0)) if given and ("=" not in given[0] or Path(given[0]).exists()) else None
    )
    request = estimate.Request(path, given, model, size, memory, device, probe, trust_code)
    result = estimate.estimate(request)
    print(estimate_text.as_json(result) if json else estimate_text.as_text(result))


@app.command()
def verify(config: ConfigFile, overrides: Overrides = None) -> None:
    """Compare streaming with plain PyTorch, on a crop of your own data."""
    from gigatrain.config.files import load_config

    settings = load_config(config, overrides or ())
    from gigatrain.runs import verify as verifying

    verifying.verify(settings)


@app.command()
def demo(
    folder: Annotated[Path, Argument(metavar="[DIR]")] = Path("demo"), overrides: Overrides = None
) -> None:
    """Make synthetic slides and their config, train on them, and predict."""
    from gigatrain.runs import demo as showing

    if "=" in str(folder):
        folder, overrides = Path("demo"), [str(folder), *(overrides or ())]
    showing.demo(folder, overrides or ())
