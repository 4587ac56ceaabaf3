# Tests every change, gates each pull request on its speed, and measures and publishes each push to main.
#
# In the repository's settings:
# - Pages: set the source to "GitHub Actions".
# - To gate and measure on a GPU, set the variable GPU_RUNNER to the label of a runner that has one.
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

env:
  # The branch that keeps what this workflow measures. Main may be protected, and its docs quote its own results.
  KEPT: measurements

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

  measure:
    if: github.event_name == 'push' && vars.GPU_RUNNER != ''
    runs-on: ${{ vars.GPU_RUNNER }}
    timeout-minutes: 150
    permissions:
      contents: read
    outputs:
      artifact: ${{ steps.upload.outputs.artifact-id }}
    steps:
      - uses: actions/checkout@v7
        with:
          fetch-depth: 0
          persist-credentials: false
      - uses: actions/setup-python@v7
        with:
          python-version: "3.12"
      - run: python -m pip install --no-cache-dir -r requirements.txt
      - name: Add the kept results
        run: &add-kept-results |
          if git rev-parse --quiet --verify "origin/$KEPT"; then
            git archive --prefix=kept/ "origin/$KEPT" | tar -x -C "$RUNNER_TEMP"
            python -m tracking.merge "$RUNNER_TEMP/kept"
          fi
      # GitHub drops a waiting run when another push comes, so this starts from the last commit that was kept.
      - name: Measure the new commits
        id: run
        timeout-minutes: 120
        env:
          BEFORE: ${{ github.event.before }}
        run: |
          since=$(git log -1 --format=%b "origin/$KEPT" -- 2>/dev/null) || since=$BEFORE
          git merge-base --is-ancestor "$since" HEAD^ 2>/dev/null || since=HEAD^
          asv run "$since..HEAD"
      # A failed point or a time limit leaves results that are worth keeping.
      - name: Gather the results that main lacks
        if: ${{ !cancelled() && steps.run.outcome != 'skipped' }}
        run: |
          mkdir "$RUNNER_TEMP/new"
          git ls-files --modified --others --exclude-standard 'results/*/*-*.json' | while read -r file; do
            cp --parents "$file" "${file%.json}.notes" "${file%/*}/machine.json" "$RUNNER_TEMP/new"
          done
      - id: upload
        if: ${{ !cancelled() && steps.run.outcome != 'skipped' }}
        uses: actions/upload-artifact@v7
        with:
          name: results
          path: ${{ runner.temp }}/new
          overwrite: true

  # A job of its own, so that none of the repository's code runs with the right to push.
  keep:
    needs: measure
    if: ${{ !cancelled() && needs.measure.outputs.artifact }}
    runs-on: ubuntu-latest
    timeout-minutes: 15
    permissions:
      contents: write
    steps:
      - uses: actions/checkout@v7
        with:
          fetch-depth: 0
      - uses: actions/download-artifact@v8
        with:
          name: results
          path: ${{ runner.temp }}/new
      - name: Commit them to their branch
        run: |
          git switch "$KEPT" || git switch --orphan "$KEPT"
          cp -r "$RUNNER_TEMP/new/results" .
          git add results
          git -c user.name=github-actions -c user.email=github-actions@users.noreply.github.com \
            commit --allow-empty -m "Measure main" -m "$GITHUB_SHA"
          git push origin "$KEPT"

  publish:
    needs: keep
    if: ${{ !cancelled() && github.event_name != 'pull_request' && github.ref == 'refs/heads/main' }}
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
      - name: Add the kept results
        run: *add-kept-results
      - run: asv publish
      - uses: actions/upload-pages-artifact@v5
        with:
          path: html

  # A job of its own, so that none of the repository's code runs with the right to deploy.
  deploy:
    needs: publish
    # Without a condition, a skipped `measure` would skip this too.
    if: ${{ !cancelled() && needs.publish.result == 'success' }}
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
