classification:
  predict:
    - {path: 3.tiff}
    - {path: 4.tiff}
segmentation:
  resume: segmentation/config.yaml
  predict:
    - {path: 3.tiff}
    - {path: 4.tiff}
