# shellcheck shell=bash
# Containers and packages, each in a scratch root from which the checkout cannot be seen.
# bubblewrap stands in for a container engine.

readonly HOST_LIBRARIES=/usr/lib/x86_64-linux-gnu BASE_IMAGE=/run/base-image
readonly OLD_RELEASE=$BUILD/release-wire-1

# add_to_image ROOT FILE...: with the libraries that the files need.
add_to_image() {
  { printf '%s\n' "${@:2}" && ldd "${@:2}" | grep -oP '/\S+(?= \(0x)'; } | sort -u |
    xargs -d '\n' cp --dereference --parents --target-directory "$1"
}

# Makes $IMAGE: rdma-core and the C and C++ libraries, and nothing of verbshim's. Its library
# folder has Debian's name and Fedora's.
new_image() {
  if [[ ! -e $BASE_IMAGE ]]; then
    local root=$BASE_IMAGE.partial folder
    mkdir -p "$root"/{usr/{bin,lib,lib64},etc/libibverbs.d,var/lib/dpkg}
    for folder in bin lib lib64; do ln -s "usr/$folder" "$root/$folder"; done
    ln -s ../lib64 "$root$HOST_LIBRARIES"
    add_to_image "$root" /usr/bin/{sh,install,rm,ibv_devinfo,ibv_srq_pingpong} \
      "$HOST_LIBRARIES"/{libibverbs/librxe-rdmav*.so,librdmacm.so.1,libstdc++.so.6}
    cp /etc/libibverbs.d/rxe.driver "$root/etc/libibverbs.d/"
    cp "$BUILD/tests/vm/libno_srq.so" "$root/usr/lib64/"
    mv "$root" "$BASE_IMAGE"
  fi
  IMAGE=$LOGS/image
  cp -a "$BASE_IMAGE" "$IMAGE"
  # As in an engine's writable layer, mount points can then be made.
  chown nobody "$IMAGE" "$IMAGE/usr/lib64"
}

# What a package manager would bring along with verbshim.
add_dependencies() { cp --dereference "$HOST_LIBRARIES/libinih.so.1" "$IMAGE/usr/lib64/"; }

# in_container [BWRAP_OPTION...] PROGRAM...: without root, on a device without an SRQ.
in_container() {
  as_user bwrap --unshare-user --unshare-pid --unshare-ipc --die-with-parent --bind "$IMAGE" / \
    --chdir / --proc /proc --dev /dev --dev-bind /dev/infiniband /dev/infiniband --ro-bind /sys /sys \
    --setenv LD_PRELOAD libno_srq.so "$@"
}

# The server is in the container, and the client outside it has the device's own SRQ.
container_has_srq() {
  local pingpong=(ibv_srq_pingpong -d rxe0 -g 1 -n 100 -r 64)
  VERBSHIM_LOG=info start_server in_container "$@" "${pingpong[@]}"
  run_client "${pingpong[@]}" "$RXE0"
  wait_server
  expect_log server 'emulating an SRQ'
  refute_log server 'libibverbs: Warning|verbshim: (warn|error)'
}

container_lacks_srq() {
  must_fail in_container ibv_srq_pingpong -d rxe0 -g 1 &>"$LOGS/refused.log"
  expect_equal "what the program says" "$(<"$LOGS/refused.log")" "Couldn't create SRQ"
}

# check_passes_in_container COMMAND
check_passes_in_container() {
  in_container "$1" check -d rxe0 &>"$LOGS/self-test.log"
  local feature
  for feature in srq xrc rd; do expect_log self-test "^  $feature +passed"; done
}

# The options are those of docs/recipes.md.
the_plugin_can_be_mounted_in() {
  new_image
  container_lacks_srq
  container_has_srq --ro-bind "$HOST_LIBRARIES/libibverbs" /opt/verbshim \
    --ro-bind "$HOST_LIBRARIES/libinih.so.1" "$HOST_LIBRARIES/libinih.so.1" \
    --setenv RDMAV_DRIVERS /opt/verbshim/libverbshim \
    --setenv LD_PRELOAD libno_srq.so:/opt/verbshim/libverbshim-preload.so
}

a_clone_passes_its_check() {
  new_image
  add_dependencies
  tar -C "$IMAGE" -xf "$BUILD/clone.tar"
  check_passes_in_container "/opt/my verbshim/bin/verbshim"
}

# The images have no database of their own files, so dependencies are not looked up. Nobody is
# there to answer a question.
image_dpkg() { dpkg --root "$IMAGE" --force-depends "$@" </dev/null; }
image_rpm() { rpm --root "$IMAGE" --dbpath /var/lib/rpm --nodeps "$@" </dev/null; }

# upgrade_keeps_settings PACKAGE INSTALLER...: from the first release, whose comments differ.
upgrade_keeps_settings() {
  local settings=$IMAGE/etc/verbshim.conf
  "${@:2}" "$OLD_RELEASE/verbshim.${1##*.}"
  must_fail cmp -s "$settings" "$SOURCE/etc/verbshim.conf"
  echo 'pool_size = 7' >>"$settings"
  cp "$settings" "$LOGS/edited"
  "${@:2}" "$1"
  cmp "$settings" "$LOGS/edited"
  in_container verbshim status -d rxe0 &>"$LOGS/upgraded.log"
  expect_log upgraded "^verbshim +$(verbshim --version | cut -d' ' -f2)$"
  expect_log upgraded 'pool_size = 7 +/etc/verbshim.conf'
}

expect_files_left() {
  expect_equal "what is left" "$(cd "$IMAGE" && find etc usr -name '*verbshim*' | sort | xargs)" "$1"
}

the_deb_is_installed_upgraded_and_removed() {
  local package=("$BUILD"/packages/verbshim_*.deb)
  new_image
  add_dependencies
  upgrade_keeps_settings "${package[0]}" image_dpkg --install
  image_dpkg --remove verbshim
  expect_files_left etc/verbshim.conf
  image_dpkg --purge verbshim
  expect_files_left ''

  image_dpkg --install "${package[0]}"
  cmp "$IMAGE/etc/verbshim.conf" "$SOURCE/etc/verbshim.conf"
  container_has_srq
  check_passes_in_container verbshim
  image_dpkg --purge verbshim
  expect_files_left ''
}

the_rpm_is_installed_upgraded_and_removed() {
  local package=("$BUILD"/packages/verbshim-*.x86_64.rpm)
  new_image
  add_dependencies
  image_rpm --install "${package[0]}"
  image_rpm --verify verbshim
  container_has_srq
  check_passes_in_container verbshim
  image_rpm --erase verbshim
  expect_files_left ''

  upgrade_keeps_settings "${package[0]}" image_rpm --upgrade
  image_rpm --erase verbshim
  expect_files_left 'etc/verbshim.conf.rpmnew etc/verbshim.conf.rpmsave'
  container_lacks_srq
}

check image-mounted the_plugin_can_be_mounted_in
check image-clone a_clone_passes_its_check
check image-deb the_deb_is_installed_upgraded_and_removed
check image-rpm the_rpm_is_installed_upgraded_and_removed
