# shellcheck shell=bash
# One boot for both. The second ends by taking the installation and the devices away.

source "$SOURCE/tests/admin/guest_images.sh"
source "$SOURCE/tests/admin/guest.sh"
