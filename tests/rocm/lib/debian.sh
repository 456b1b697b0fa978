# shellcheck shell=bash
# Fetches Debian's ROCm packages into the cache. Nothing is installed: apt gets a state folder of
# its own, and the packages are only unpacked. Needs cache.sh.

: "${cache:?}"

# Where Debian keeps each major version. Both suites move on, so what arrives is checked.
declare -A suite=([6]=sid [7]=experimental)
keyring=/usr/share/keyrings/debian-archive-keyring.gpg

# Ends with the status that test runners read as "skipped".
skip() {
    local rule='************************************************************************'
    printf '%s\n' "$rule" "SKIPPED: Debian's ROCm packages cannot be had: $*." \
        "Nothing was checked against AMD's real headers or libraries." "$rule" >&2
    exit 77
}

# Prints the address of the Debian archive that this machine's apt uses.
debian_mirror() {
    # shellcheck disable=SC2016 # The fields are apt's.
    apt-get indextargets --no-release-info --format '$(REPO_URI) $(COMPONENT)' |
        awk '$2 == "main" && $1 ~ /\/debian\/?$/ && !found++ { print $1 }'
}

# open_archive FOLDER: reads the package lists, and sets `apt` to the options that select them.
open_archive() {
    local state=$1/apt mirror name
    command -v apt-get >/dev/null || skip "this machine has no apt-get"
    [[ $(dpkg --print-architecture) == amd64 ]] || skip "this machine is not amd64"
    [[ -r $keyring ]] || skip "$keyring is missing"
    mirror=$(debian_mirror)
    [[ $mirror ]] || skip "no apt source of this machine is a Debian mirror"

    mkdir -p "$state"/{lists/partial,archives/partial,none}
    : >"$state/status"
    for name in sid experimental; do
        echo "deb [signed-by=$keyring target=Packages] $mirror $name main"
    done >"$state/rocm.list"
    apt=(-o "Dir::Etc::sourcelist=$state/rocm.list" -o "Dir::Etc::sourceparts=$state/none"
        -o "Dir::State=$state" -o "Dir::State::status=$state/status" -o "Dir::Cache=$state"
        -o "APT::Sandbox::User=$(id -un)" -o Acquire::Retries=2)
    apt-get "${apt[@]}" -qq --error-on=any update || skip "the package lists did not download"
}

# with_dependencies ROCM PACKAGE...: prints NAME=VERSION of each package and of all that it needs.
with_dependencies() {
    apt-get "${apt[@]}" -t "${suite[$1]}" --simulate --no-install-recommends install "${@:2}" |
        awk '$1 == "Inst" { print $2 "=" substr($3, 2) }'
}

# unpack ROCM FOLDER PACKAGE...: downloads just these packages, and unpacks them into FOLDER.
unpack() {
    local rocm=$1 folder=$2 package
    (cd "$folder/apt/archives" && apt-get "${apt[@]}" -qq -t "${suite[$rocm]}" download "${@:3}") ||
        skip "the packages of ROCm $rocm did not download"
    for package in "$folder"/apt/archives/*.deb; do
        dpkg --fsys-tarfile "$package" | tar -x -C "$folder" --exclude=./usr/share/{doc,man,locale}
        rm "$package"
    done
}

# The RCCL in sid is 2.13, which is older than any ROCm 6's and has no non-blocking communicators.
# Debian has no hipBLASLt of ROCm 6.
header_packages=(libamdhip64-dev librocblas-dev libmiopen-dev librocfft-dev
    {librccl-dev,libhipblaslt-dev,libhipblas-common-dev}"/${suite[7]}")

# fetch_headers ROCM FOLDER
fetch_headers() {
    local rocm=$1 folder=$2
    open_archive "$folder"
    unpack "$rocm" "$folder" "${header_packages[@]}"
    rm -r "$folder/apt"
    grep -q "define HIP_VERSION_MAJOR $rocm\$" "$folder/usr/include/hip/hip_version.h" ||
        skip "${suite[$rocm]} no longer holds ROCm $rocm"
}

# fetch_libraries ROCM FOLDER
fetch_libraries() {
    local rocm=$1 folder=$2 wanted listing packages
    echo "Fetching Debian's ROCm $rocm libraries into $folder (once; about 450 MiB)"
    open_archive "$folder"
    wanted=("librocblas$((rocm - 2))" "libhiprtc$rocm" libmiopen1 librocfft0 patchelf)
    if ((rocm == 6)); then
        # This MIOpen builds its kernels with an outside compiler.
        wanted+=(clang-21 clang-tools-21 lld-21 llvm-21 rocm-device-libs-21)
    fi
    listing=$(with_dependencies "$rocm" "${wanted[@]}") ||
        skip "${suite[$rocm]} no longer holds ROCm $rocm"
    # Left out: the runtime that we stand in for, and 800 MB of tuning databases.
    mapfile -t packages < <(grep -Ev '^(libamdhip64-|libmiopen-tests-data=)' <<<"$listing")
    unpack "$rocm" "$folder" "${packages[@]}" "${header_packages[@]}"
    rm -r "$folder/apt"
}

# fetch_hipblaslt FOLDER
fetch_hipblaslt() {
    echo "Fetching Debian's hipBLASLt into $1 (once; about 250 MiB)"
    open_archive "$1"
    unpack 7 "$1" libhipblaslt1
    rm -r "$1/apt"
}
