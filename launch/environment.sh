# shellcheck shell=bash
# Sourced by the other launchers. Sets $root, the checkout; $toolchain, its conda environment; and
# $build, the folder that is built in.

root=$(cd -P "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
# shellcheck disable=SC2034 # the launchers read these
toolchain=${WRING_ENV:-$root/.env} build=$root/build${WRING_SANITIZER:+/$WRING_SANITIZER}

# install_environment FOLDER FILE [REQUIREMENTS]
# Makes FOLDER hold the conda environment of FILE, and the pip REQUIREMENTS, unless it already does.
install_environment() {
  local folder=$1 file=$2 requirements=${3:-} wanted installer
  wanted=$(cat "${@:2}")
  if [[ -f $folder/wring-installed && $(<"$folder/wring-installed") == "$wanted" ]]; then
    return
  fi
  if ! installer=$(command -v micromamba || command -v mamba || command -v conda); then
    echo "wring installs its dependencies with micromamba, mamba or conda, and found none." >&2
    echo "Install one of them, or build with plain CMake as docs/installing.md describes." >&2
    exit 1
  fi
  # An installer empties its target, which is safe only for a folder that is ours.
  if [[ $folder != "$root"/.env* && ! -f $folder/wring-installed && -d $folder && -n $(ls -A "$folder") ]]; then
    echo "$folder is not empty, and holds no finished install of wring's. Installing would erase it." >&2
    echo "Remove it yourself, or set WRING_ENV to a new folder." >&2
    exit 2
  fi
  echo "Installing ${file#"$root"/} into $folder" >&2
  "$installer" env create --yes --quiet --prefix "$folder" --file "$file" >&2
  if [[ -n $requirements ]]; then
    "$folder/bin/python" -m pip install --quiet --root-user-action=ignore -r "$requirements" >&2
  fi
  printf '%s\n' "$wanted" >"$folder/wring-installed"
}
