folds:
  resume: folds.yaml
  predict:
    - {path: data/f0.h5}
    - {path: data/f3.h5}
survival:
  resume: survival.yaml
  predict:
    - {path: [data/f0.h5, data/f1.h5], covariates: {age: 61}}
    - {path: [data/f0.h5, data/f1.h5], covariates: {age: --}}
    - {path: [data/f0.h5, data/f1.h5], covariates: {age: 47}}
    - {path: [data/f0.h5, data/f1.h5], covariates: {age: '[Not Available]'}}
mixed:
  resume: mixed.yaml
  predict:
    - {path: data/s0.tiff, covariates: {age: 61}}
    - {path: data/s1.tiff, covariates: {age: null}}
frozen:
  resume: frozen.yaml
  predict:
    - {path: data/s0.tiff}
    - {path: data/s1.tiff}
lora:
  resume: lora.yaml
  predict:
    - {path: data/s0.tiff}
    - {path: data/s1.tiff}
factory:
  resume: factory.yaml
  predict:
    - {path: data/p0.jpg}
    - {path: data/p1.jpg}
regions:
  resume: regions.yaml
  predict:
    - {path: data/ct0.nii.gz}
    - {path: data/ct2.nii.gz}
crops:
  resume: crops.yaml
  predict:
    - {path: data/p0.jpg}
translation:
  resume: translation.yaml
  predict:
    - {path: data/p0.jpg}
