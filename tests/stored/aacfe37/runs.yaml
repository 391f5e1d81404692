threshold:
  resume: threshold.yaml
  predict:
    - {path: data/s0.tiff}
    - {path: data/s1.tiff}
    - {path: data/s4.tiff}
    - {path: data/s5.tiff}
bags:
  resume: bags.yaml
  predict:
    - {path: [data/f0.h5, data/f1.h5], covariates: {age: 61}}
    - {path: [data/f2.h5, data/f3.h5], covariates: {age: --}}
crops:
  resume: crops.yaml
  predict:
    - {path: data/p0.jpg}
critic:
  resume: critic.yaml
  predict:
    - {path: data/p0.jpg}
