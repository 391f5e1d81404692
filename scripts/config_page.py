"""Write docs/reference/config.md from the schema."""

from pathlib import Path

from gigatrain.config.keys import keys

INTRODUCTION = """\
# Configuration

<!-- Made by scripts/config_page.py from gigatrain/config/schema.py. -->

```yaml
task: classification
data: slides.csv      # short for data: {table: slides.csv}
model: resnet18       # short for model: {name: resnet18}
```

Paths in a config are relative to it, and paths in a table to the table. Every command that takes a
config also takes overrides such as `train.epochs=5`, whose paths are relative to the current
folder. Sizes are bytes or text: `512MiB` is binary and `24GB` decimal. `1e-4` is a number; `no` and
`0012` stay text where text is wanted. An unknown or repeated key is an error.

| key | default | meaning |
|---|---|---|
"""


def page() -> str:
    lines = []
    for key, field in keys().items():
        if key not in ("data", "model", "train", "translation", "memory"):
            unset = field.is_required() or field.default in (None, {}, "")
            unset = unset or "(recipes.md" in field.description
            default = "" if unset else f"`{str(field.default).lower()}`"
            lines.append(f"| `{key}` | {default} | {field.description} |\n")
    return INTRODUCTION + "".join(lines)


if __name__ == "__main__":
    (Path(__file__).parents[1] / "docs/reference/config.md").write_text(page())
