# shellcheck shell=bash
# Sourced by the cluster launchers, in a checkout or installed. Sets $launchers, their folder;
# $wring; and $mpirun, which must belong to the MPI that wring was built with.

refuse() {
  printf '%s\n' "$@" >&2
  exit 2
}

launchers=$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")
if [[ -f $launchers/environment.sh ]]; then
  # shellcheck source=launch/environment.sh
  source "$launchers/environment.sh"
  wring=$build/wring
  mpirun=$toolchain/bin/mpirun
else
  prefix=${launchers%/share/wring/launch}
  wring=$prefix/bin/wring
  mpirun=$prefix/bin/mpirun
  [[ -x $mpirun ]] || mpirun=$(<"$launchers/mpirun-of-build")
  # Under srun, nothing else tells the package's Open MPI where it was unpacked.
  [[ ! -x $prefix/libexec/mpirun ]] || export OPAL_PREFIX=$prefix PMIX_PREFIX=$prefix
fi
[[ -x $mpirun ]] || mpirun=mpirun
mpirun=${WRING_MPIRUN:-$mpirun}
wring=$(realpath --no-symlinks --canonicalize-missing -- "${WRING_PROGRAM:-$wring}")
[[ -x $wring ]] || refuse "$wring does not exist; build it first, or set WRING_PROGRAM."

# split_arguments [OPTION... --] ARGUMENT... sets $options and $arguments, and fails if it cannot.
split_arguments() {
  options=()
  if [[ ${1:-} == -* ]]; then
    while (($# > 0)) && [[ $1 != -- ]]; do
      options+=("$1")
      shift
    done
    shift || return 1
  fi
  arguments=("$@")
  ((${#arguments[@]} > 0))
}

# has_option PATTERN holds if that regular expression matches the whole of one of $options.
has_option() {
  local option
  for option in "${options[@]}"; do
    [[ $option =~ ^($1)$ ]] && return
  done
  return 1
}
