# The paper's Table 3, at the block sizes of its Figure 7. Its "uniform scaling" is the strength path.
published: true
domain: [math, medical]
methods:
  - {name: oft, block_size: [16, 32, 64, 128]}
variants:
  - {name: interpolate, path: strength, alpha: [1.0, 0.8, 0.4]}
  - {name: safe_rho}
  - {name: min_rho}
  - {name: block_drop, p: [0.2, 0.4]}
  - {name: layer_drop, layers: 18-27}
profiles:
  cpu:
    methods:
      - {name: oft, block_size: [16, 32, 64]}
