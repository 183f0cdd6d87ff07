# Copy to .github/workflows/ in a repository that holds hazehawk's source.
name: engines
on: [push, workflow_dispatch]
permissions:
  contents: read
jobs:
  rtx4090:
    runs-on: ubuntu-latest
    strategy:
      matrix:
        precision: [fp16, int8]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version-file: .python-version
      - run: pip install '.[tensorrt-rtx]'
      - run: >-
          hazehawk build flight --precision ${{ matrix.precision }}
          --target rtx4090 --frame 1920x1080 --out built
      - uses: actions/upload-artifact@v4
        with:
          name: engines-${{ matrix.precision }}
          path: built/
