# The oldest Python and NumPy, and Colab's llvmlite of 2026. No supported JAX runs on NumPy 1.
channels: [conda-forge, nodefaults]
dependencies:
  - python=3.11
  - numpy=1.26.4
  - pytorch=2.9.*=cpu_generic*
  - pip
  - pip:
      - numpy==1.26.4
      - keras==3.10.0
      - numba==0.61.2
      - llvmlite==0.44.0
      - scipy
      - pytest
