name: CI
on:
  push:
    branches: [main]
  pull_request:
permissions:
  contents: read
jobs:
  ci:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
      # .ci/run would install it too, but only as root.
      - run: sudo apt-get update && sudo apt-get install -y bazel-skylib
      - run: .ci/run
        shell: bash -el {0}
