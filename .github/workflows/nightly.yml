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
    timeout-minutes: 360
    strategy:
      fail-fast: false
      matrix:
        frameworks: [pinned]
        job: [1/4, 2/4, 3/4, 4/4]
        options: ["--only suite,pairs,findings,regressions,proof"]
        include:
          - frameworks: newest
            job: 1/1
            options: --only suite --world-sizes 2 --launchers own --every 4
    steps:
      - uses: actions/checkout@v5
      - if: matrix.frameworks == 'newest'
        run: ci/venv pip install --upgrade torch deepspeed lightning accelerate transformers
      # On a single runner the five jobs take turns, and still end within one night.
      - run: >-
          ci/nightly --device cuda --gpus ${{ vars.NIGHTLY_GPUS || 2 }} --hours ${{ vars.NIGHTLY_HOURS || 2 }}
          --job ${{ matrix.job }} ${{ matrix.options }}
      - if: always()
        uses: actions/upload-artifact@v4
        with:
          name: nightly-${{ matrix.frameworks }}-${{ strategy.job-index }}
          path: build/nightly
