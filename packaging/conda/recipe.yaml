# For rattler-build. packaging/conda/build runs it, and says what INIH_FOLDER is.
package:
  name: verbshim
  version: 0.2.0

source:
  path: ../..

build:
  number: 0
  script:
    env:
      INIH_FOLDER: ${{ env.get("INIH_FOLDER") }}
    content:
      - export PKG_CONFIG_PATH="$INIH_FOLDER:$PREFIX/lib/pkgconfig"
      - cmake $CMAKE_ARGS -S . -B build-conda -G Ninja -DBUILD_TESTING=OFF
        -DCMAKE_FIND_ROOT_PATH_MODE_LIBRARY=BOTH
      - cmake --build build-conda --parallel "$CPU_COUNT"
      - cmake --install build-conda --strip
      # conda would overwrite a user's edits, and programs read /etc/verbshim.conf.
      - install -D -m 644 -t "$PREFIX/share/verbshim" "$PREFIX/etc/verbshim.conf"
      - rm "$PREFIX/etc/verbshim.conf"
      - cp "$INIH_FOLDER/LICENSE" LICENSE.inih

requirements:
  build:
    - ${{ compiler("c") }}
    - ${{ compiler("cxx") }}
    - ${{ stdlib("c") }}
    - cmake >=3.20
    - ninja
    - pkg-config
  host:
    - cli11
    - libboost-headers
    - libnl
    - nlohmann_json
    - rdma-core >=34,<66
  run:
    - rdma-core >=34,<66

tests:
  - script:
      - verbshim status --check-config "$PREFIX/share/verbshim/verbshim.conf"
      - verbshim status -- ibv_devinfo | grep "would load. $PREFIX/"

about:
  summary: SRQ, XRC and reliable datagrams for RDMA adapters that lack them
  license: BSD-2-Clause AND BSD-3-Clause
  license_file:
    - LICENSE
    - LICENSE.inih
