site_name: gigatrain
site_description: Train PyTorch networks on medical images that are too large for a GPU.
site_dir: build/site

theme:
  name: material
  font: false
  features: [navigation.sections, content.code.copy]

markdown_extensions:
  - pymdownx.superfences
  - toc: {permalink: true}

# With --strict, each of these fails the build.
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Home: index.md
  - Tutorials:
      - tutorials/slides.md
      - tutorials/volumes.md
      - tutorials/own_loop.md
  - How-to guides:
      - how-to/install.md
      - how-to/questions.md
      - how-to/layouts.md
      - how-to/resolution.md
      - how-to/background.md
      - how-to/bags.md
      - how-to/slides.md
      - how-to/xrays.md
      - how-to/volumes.md
      - how-to/segmentation.md
      - how-to/lesions.md
      - how-to/evidence.md
      - how-to/survival.md
      - how-to/translation.md
      - how-to/encoders.md
      - how-to/features.md
      - how-to/aggregators.md
      - how-to/nnunet.md
      - how-to/own_network.md
      - how-to/training.md
      - how-to/resume.md
      - how-to/cross_validation.md
      - how-to/baselines.md
      - how-to/evaluate.md
      - how-to/predict.md
      - how-to/heatmaps.md
      - how-to/ensembles.md
      - how-to/export.md
      - how-to/memory.md
      - how-to/estimate.md
      - how-to/devices.md
      - how-to/slurm.md
      - how-to/library.md
      - how-to/frameworks.md
  - Reference:
      - reference/commands.md
      - reference/config.md
      - reference/python.md
      - reference/recipes.md
      - reference/augmentation.md
      - reference/tables.md
      - reference/splits.md
      - reference/layouts.md
      - reference/formats.md
      - reference/masks.md
      - reference/annotations.md
      - reference/boxes.md
      - reference/models.md
      - reference/encoders.md
      - reference/runs.md
      - reference/outputs.md
      - reference/findings.md
      - reference/metrics.md
      - reference/limits.md
  - Explanation:
      - explanation/tiling.md
      - explanation/sampling.md
      - explanation/design.md
  - benchmarks.md
