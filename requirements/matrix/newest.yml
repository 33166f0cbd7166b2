# Whatever is newest today. TensorFlow 2.22 cannot be imported beside NumPy 2.6.
channels: [conda-forge, nodefaults]
dependencies:
  - python=3.13
  - numpy<2.6
  - pytorch=*=cpu_generic*
  - pip
  - pip:
      - numpy<2.6
      - tensorflow-cpu
      - keras
      - jax
      - scipy  # Keras on JAX imports it, and neither asks for it
      - ipykernel
      - pytest
