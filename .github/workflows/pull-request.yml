name: pull request
on:
  pull_request:
  push:
    branches: [main]
permissions:
  contents: read
jobs:
  cpu:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    env:
      # pip prefers this index's "+cpu" build of torch, which the CUDA emulator needs.
      PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
      # Ubuntu denies the runner's Chromium the user namespaces for its sandbox, so it borrows that of Chrome.
      CHROME_DEVEL_SANDBOX: /opt/google/chrome/chrome-sandbox
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: bash .ci/run
