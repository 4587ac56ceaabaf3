# Tests every change, gates each pull request on its speed, and publishes the committed results from main.
#
# In the repository's settings:
# - Pages: set the source to "GitHub Actions".
# - To gate on a GPU, set the variable GPU_RUNNER to the label of a runner that has one.
# - Before you add that runner, choose "Require approval for all external contributors" under Actions > General.
name: Performance

on:
  pull_request:
  push:
    branches: [main]
  workflow_dispatch:

permissions: {}

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

defaults:
  run:
    # Named, so that a pipeline fails if any part of it does.
    shell: bash

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    permissions:
      contents: read
    steps:
      - uses: actions/checkout@v7
        with:
          fetch-depth: 0
          persist-credentials: false
      - uses: actions/setup-python@v7
        with:
          python-version: "3.12"
      - run: .ci/run
        env:
          # torch and its CUDA libraries take gigabytes, which a cache would double.
          PIP_NO_CACHE_DIR: "1"

  gate:
    if: github.event_name == 'pull_request'
    # A fork gets a hosted runner. It can edit this line, so only the approval above keeps its code off the GPU runner.
    runs-on: ${{ github.event.pull_request.head.repo.full_name == github.repository && vars.GPU_RUNNER || 'ubuntu-latest' }}
    timeout-minutes: 45
    permissions:
      contents: read
    steps:
      - uses: actions/checkout@v7
        with:
          fetch-depth: 0
          persist-credentials: false
      - uses: actions/setup-python@v7
        with:
          python-version: "3.12"
      - run: python -m pip install --no-cache-dir -r requirements.txt
      # HEAD is the pull request merged into its base, so its first parent differs from it by that change alone.
      - name: Time the change against its base
        run: nox -s gate -- HEAD^1 HEAD | tee --append "$GITHUB_STEP_SUMMARY"

  publish:
    if: github.event_name != 'pull_request' && github.ref == 'refs/heads/main'
    runs-on: ubuntu-latest
    timeout-minutes: 15
    permissions:
      contents: read
    steps:
      - uses: actions/checkout@v7
        with:
          # Results of commits that the clone lacks would be left out.
          fetch-depth: 0
          persist-credentials: false
      - uses: actions/setup-python@v7
        with:
          python-version: "3.12"
      - run: python -m pip install --constraint requirements.txt asv plotly
      - run: asv publish
      - uses: actions/upload-pages-artifact@v5
        with:
          path: html

  # A job of its own, so that none of the repository's code runs with the right to deploy.
  deploy:
    needs: publish
    runs-on: ubuntu-latest
    timeout-minutes: 15
    permissions:
      pages: write
      id-token: write
    environment:
      name: github-pages
      url: ${{ steps.deployment.outputs.page_url }}dashboard.html
    steps:
      - id: deployment
        uses: actions/deploy-pages@v5
