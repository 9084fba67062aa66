name: nblaunch
channels:
  - conda-forge
dependencies:
  - python=3.13
  - pytorch-cpu
  - jupyterlab
  - nbclient
  - scikit-learn
  - pip
