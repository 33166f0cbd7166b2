# Colab in late 2025, with the floor of each of gradmend's own dependencies.
channels: [conda-forge, nodefaults]
dependencies:
  - python=3.12
  - numpy=2.0.2
  - pytorch=2.9.*=cpu_generic*
  - pip
  - pip:
      - numpy==2.0.2
      - tensorflow-cpu==2.19.*
      - keras==3.10.0
      - jax==0.7.2
      - numba==0.60.0
      - llvmlite==0.43.0
      - scipy==1.16.3
      - rich==13.0.0
      - typer==0.16.0
      - libcst==1.4.0
      - platformdirs==3.0.0
      - ipython==7.34.0
      - nbformat==5.7.0
      - ipykernel==6.17.1
      - pytest==8.0.0
