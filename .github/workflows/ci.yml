name: CI

on:
  push:
    branches: [main]
  pull_request:
  workflow_call:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
        with:
          # The tests of upgrades build the previous release from the history.
          fetch-depth: 0
      - uses: actions/setup-node@v4
        with:
          node-version: 20
      - uses: mamba-org/setup-micromamba@v2
      - run: .ci/run

  image:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - run: docker build -t redis-semaphore .
      - name: Run a job in the image
        run: |
          docker run -d --name server redis-semaphore
          timeout 30 sh -c 'until docker exec server redis-cli -e SEM.ENDGRACE; do sleep 1; done'
          docker exec server redis-sem run job --timeout 10s -- printenv SEM_TOKEN
