patches:
  resume: patches.yaml
  predict:
    - {path: data/s0.tiff}
    - {path: data/s1.tiff}
frozen:
  resume: frozen.yaml
  predict:
    - {path: data/s0.tiff}
    - {path: data/s1.tiff}
masks:
  resume: masks.yaml
  predict:
    - {path: data/p0.jpg}
vectors:
  resume: vectors.yaml
  predict:
    - {path: data/f0.h5}
    - {path: data/f2.h5}
