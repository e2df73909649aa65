name: Release

# The repository's variable IMAGE names the image, with its registry. Its secrets are REGISTRY_USER,
# REGISTRY_TOKEN, NPM_TOKEN and PYPI_TOKEN.
on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  ci:
    uses: ./.github/workflows/ci.yml

  dist:
    strategy:
      matrix:
        include:
          - { runner: ubuntu-24.04, target: x86_64-unknown-linux-gnu }
          - { runner: ubuntu-24.04, target: aarch64-unknown-linux-gnu }
          - { runner: ubuntu-24.04, target: x86_64-unknown-linux-musl }
          - { runner: ubuntu-24.04, target: aarch64-unknown-linux-musl }
          - { runner: macos-15, target: "" }
          - { runner: macos-15-intel, target: "" }
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-node@v4
        with:
          node-version: 20
      - name: Check that the tag names this version
        run: grep -Fx "version = \"${GITHUB_REF_NAME#v}\"" Cargo.toml
      - run: make dist TARGET=${{ matrix.target }}
      - uses: actions/upload-artifact@v4
        with:
          name: dist-${{ strategy.job-index }}
          path: dist/

  publish:
    needs: [ci, dist]
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    permissions:
      contents: write
    steps:
      - uses: actions/checkout@v4
      - uses: actions/download-artifact@v4
        with:
          path: parts/
      - name: Gather the packages
        # Each platform has made the packages that are the same for all.
        run: |
          mkdir dist
          for part in parts/*; do cp "$part"/* dist/; done
          cd dist && rm SHA256SUMS && sha256sum -- * > ../SHA256SUMS && mv ../SHA256SUMS .
      - name: Publish the release
        run: gh release create "$GITHUB_REF_NAME" dist/* --verify-tag --notes-file CHANGELOG.md
        env:
          GH_TOKEN: ${{ github.token }}
      - name: Publish the wheels and the source distribution
        run: pipx run twine upload dist/redis_semaphore_native-*
        env:
          TWINE_USERNAME: __token__
          TWINE_PASSWORD: ${{ secrets.PYPI_TOKEN }}
      - name: Publish the addons, and then the npm package that needs them
        run: |
          registry=$(npm config get registry)
          npm config set "${registry#*:}:_authToken" "$NPM_TOKEN"
          for package in dist/redis-semaphore-native-{linux,darwin}-*.tgz dist/redis-semaphore-native-[0-9]*.tgz; do
            npm publish "./$package"
          done
        env:
          NPM_TOKEN: ${{ secrets.NPM_TOKEN }}
      - uses: docker/setup-qemu-action@v3
      - uses: docker/setup-buildx-action@v3
      - name: Publish the image
        run: |
          docker login "${IMAGE%%/*}" --username "$REGISTRY_USER" --password-stdin <<< "$REGISTRY_TOKEN"
          docker buildx build --push --platform linux/amd64,linux/arm64 -t "$IMAGE:${GITHUB_REF_NAME#v}" .
        env:
          IMAGE: ${{ vars.IMAGE }}
          REGISTRY_USER: ${{ secrets.REGISTRY_USER }}
          REGISTRY_TOKEN: ${{ secrets.REGISTRY_TOKEN }}
