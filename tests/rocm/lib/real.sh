# shellcheck shell=bash
# Runs a program on Debian's ROCm libraries. They need a newer C library than this machine may
# have, so the program is copied, and the copy is told to use the loader that came with them.
# LD_LIBRARY_PATH cannot do that, and would break every other program that it starts.
# Needs cache.sh, debian.sh and build.sh.

: "${here:?}" "${cache:?}"

# patchelf ROOT ARGUMENT...
patchelf() {
    local libraries=$1/usr/lib/x86_64-linux-gnu
    "$libraries/ld-linux-x86-64.so.2" --library-path "$libraries" "$1/usr/bin/patchelf" "${@:2}"
}

# relocate ROOT PROGRAM [FOLDER...]: makes PROGRAM find libraries in the FOLDERs, then in ROOT.
relocate() {
    local libraries=$1/usr/lib/x86_64-linux-gnu own search
    own=$(patchelf "$1" --print-rpath "$2")
    search=$(printf '%s:' "${@:3}" "$libraries")$own
    patchelf "$1" --set-interpreter "$libraries/ld-linux-x86-64.so.2" "$2"
    # An RPATH, unlike a RUNPATH, also holds for what the libraries need and open.
    patchelf "$1" --force-rpath --set-rpath "${search%:}" "$2"
}

# adapt_libraries ROCM ROOT FOLDER: edits ROOT in place. FOLDER only records that this was done.
adapt_libraries() {
    local rocm=$1 root=$2 library tool
    # A library's RUNPATH would hide the program's RPATH from it.
    while read -r library; do
        patchelf "$root" --remove-rpath "$library"
    done < <(find "$root/usr/lib" -type f -regex '.*/lib\(MIOpen\|LLVM\|clang-cpp\)\.so.*')
    if ((rocm == 6)); then
        for tool in clang lld clang-offload-bundler llvm-objcopy; do
            relocate "$root" "$root/usr/lib/llvm-21/bin/$tool"
        done
    fi
}

# build_real ROCM ROOT FOLDER
build_real() {
    local rocm=$1 root=$2 folder=$3 runtime=libamdhip64.so.$1
    echo "Building the HIP stand-in for ROCm $rocm in $folder (once)"
    link_library "$folder" "$runtime" "$here"/runtime/*.cc "$here/real/hip.cc" \
        -Wl,--version-script="$here/real/versions.map",--no-undefined
    # hiprtc opens this name to learn the target.
    ln -s "$runtime" "$folder/libamdhip64.so"
    if ((rocm == 6)); then
        # rocFFT 6 expects hiprtc's functions to come with the runtime.
        patchelf "$root" --add-needed libhiprtc.so.6 "$folder/$runtime"
        link_library "$folder" libredirect.so "$here/real/redirect.cc"
        cp "$here/real/clang" "$folder"
    else
        # The copy loses its RUNPATH, which would hide the program's RPATH from it.
        local hipblaslt=$cache/hipblaslt-7/usr/lib/x86_64-linux-gnu
        cp "$hipblaslt/libhipblaslt.so.1" "$folder"
        patchelf "$root" --remove-rpath "$folder/libhipblaslt.so.1"
        ln -s "$hipblaslt/hipblaslt" "$folder"
    fi
}

# copy_program ROCM ROOT STANDINS PROGRAM FOLDER
copy_program() {
    local copy=$5/program
    # Each build of a program leaves a copy, so those not run for an hour go.
    find "$cache/programs" -mindepth 1 -maxdepth 1 -type d -mmin +60 -exec rm -rf {} + || true
    cp "$4" "$copy"
    chmod u+w "$copy"
    relocate "$2" "$copy" "$3"
    if (($1 == 6)); then
        patchelf "$2" --add-needed libredirect.so "$copy"
    fi
}

# mirror FOLDER INTO: fills INTO with links to what FOLDER holds.
mirror() {
    mkdir -p "$2"
    find "$1/" -mindepth 1 -maxdepth 1 -exec ln -s -t "$2" {} +
}

# run_real ROCM COMMAND...
run_real() {
    local rocm=$1 root=$cache/debian-$1 program entry standins folder
    if ! program=$(type -P "$2") || [[ $(head -c4 "$program") != $'\177ELF' ]]; then
        echo "$0: under real, the command must be a native program, and $2 is not" >&2
        exit 2
    fi
    program=$(realpath "$program")

    ensure "debian-$rocm" fetch_libraries "$rocm"
    ensure "debian-$rocm/adapted" adapt_libraries "$rocm" "$root"
    ((rocm == 6)) || ensure hipblaslt-7 fetch_hipblaslt
    entry=real-$rocm-$(digest_of "$here"/runtime/*.cc "$here"/real/* "$here"/lib/{build,real}.sh)
    ensure "$entry" build_real "$rocm" "$root"
    standins=$cache/$entry
    entry=programs/$(stat -c "%n %i %s %y $standins" "$program" | digest)
    [[ ! -d $cache/$entry ]] || touch -c "$cache/$entry"
    ensure "$entry" copy_program "$rocm" "$root" "$standins" "$program"

    mkdir -p "$cache/runs"
    run=$(mktemp -d "$cache/runs/XXXXXX")
    trap 'rm -rf "$run"' EXIT
    mkdir "$run/home"
    # The copy gets the neighbours of the original, in its folder and the one above.
    folder=$(dirname "$program")
    mirror "$(dirname "$folder")" "$run/tree"
    rm "$run/tree/${folder##*/}"
    mirror "$folder" "$run/tree/${folder##*/}"
    program=$run/tree/${folder##*/}/${program##*/}
    ln -f "$cache/$entry/program" "$program"

    unset XDG_CACHE_HOME XDG_CONFIG_HOME
    export HOME=${ROCM_STANDIN_HOME:-$run/home} STREAM_EXECUTOR_TEST_CACHE=$cache
    export ROCM_STANDIN_ROOT=$root ROCM_STANDIN_CLANG=$standins/clang
    # rocFFT's helper process would start with the machine's own loader.
    export ROCFFT_RTC_PROCESS=0

    # The program takes over this process, so that signals and its status need no passing on.
    # Clearing up is left to a watcher.
    trap - EXIT
    # shellcheck disable=SC2016 # For the inner shell.
    setsid -f sh -c 'tail --pid="$1" -s 0.2 -f /dev/null; rm -rf "$2"' sh $$ "$run" \
        </dev/null >/dev/null 2>&1
    exec "$program" "${@:3}"
}
