name: nightly
on:
  schedule:
    - cron: "17 2 * * *"
  workflow_dispatch:
permissions:
  contents: read
jobs:
  gpu:
    runs-on: [self-hosted, linux, gpu]
    timeout-minutes: 720
    strategy:
      fail-fast: false
      max-parallel: 1
      matrix:
        include:
          - frameworks: pinned
            parts: suite,findings,tests,regressions,proof
          - frameworks: newest
            parts: suite
    steps:
      - uses: actions/checkout@v5
      - if: matrix.frameworks == 'newest'
        run: ci/venv pip install --upgrade torch deepspeed lightning accelerate
      - run: ci/nightly --device cuda --gpus ${{ vars.NIGHTLY_GPUS || 2 }} --only ${{ matrix.parts }}
      - if: always()
        uses: actions/upload-artifact@v4
        with:
          name: nightly-${{ matrix.frameworks }}
          path: build/nightly
