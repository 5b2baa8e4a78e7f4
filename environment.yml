# Everything that `make demo`, `make test` and .ci/run need, without root:
#   micromamba create -f environment.yml && micromamba activate pellucid
name: pellucid
channels:
  - conda-forge
dependencies:
  - c-compiler
  - cxx-compiler
  - cmake>=3.25
  - ninja
  - make
  - ccache
  - fmt>=9
  - nlohmann_json
  - cli11
  - xxhash
  - pcre2>=10.40
  - zlib
  - libutf8proc
  - libcurl
  - libvulkan-headers
  - spirv-headers
  - gtest
  - clang-format=19
  - clang-tools=19
  - python=3.12
  - pytorch-cpu>=2.10
  - torchvision=*=cpu*
  - openmpi
  - pip
  - pip:
      - -r tests/requirements.txt
