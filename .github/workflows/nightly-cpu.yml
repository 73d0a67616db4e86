# Runs the evidence on GitHub's own runners, and needs no secret. In a fork, enable it once under Actions.
name: nightly on CPU
on:
  schedule:
    - cron: "43 2 * * *"
  workflow_dispatch:
permissions:
  contents: read
jobs:
  evidence:
    runs-on: ubuntu-latest
    timeout-minutes: 360
    strategy:
      fail-fast: false
      matrix:
        part: [regressions, proof]
        job: [1/3, 2/3, 3/3]
        include:
          - part: findings
            job: 1/1
    env:
      # pip prefers this index's "+cpu" build of torch. PyPI's brings CUDA, which would fill much of the disk.
      PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
      PIP_NO_CACHE_DIR: "1"
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - name: Install, with the CPU build of torch
        run: ci/venv python -c 'import torch; assert not torch.version.cuda, torch.__version__'
      # Ending before the runner's limit leaves time to write the summary and to upload the logs.
      - run: ci/nightly --device cpu --only ${{ matrix.part }} --job ${{ matrix.job }} --hours 5.5
      - if: always()
        uses: actions/upload-artifact@v4
        with:
          name: nightly-cpu-${{ matrix.part }}-${{ strategy.job-index }}
          path: build/nightly
