# Usage, in bash: source activate.sh
# Unpacks the bundle and sets PYTHONPATH and PATH, which gains the `raysuite` command.
# If RAYSUITE_PROJECT names a working tree, it replaces the bundle's copy of the project.

# Prints the directory under $2 that holds the files of the archive $1, and unpacks them once.
unpack_archive() {
    local checksum directory
    checksum=$(cksum <"$1") || return
    directory=$2/$(basename "$1" | cut -d. -f1)-${checksum%% *}
    if [ ! -e "$directory/.complete" ]; then
        # The machine may lack the xz program.
        python3 -m tarfile --filter data -e "$1" "$directory" || return
        touch "$directory/.complete"
    fi
    echo "$directory"
}

activate_gpu_bundle() {
    local bundle packages root=${XDG_CACHE_HOME:-$HOME/.cache}/raysuite-gpu-bundle/unpacked
    bundle=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd) || return
    packages=$(unpack_archive "$bundle/packages.tar.xz" "$root") || return
    if [ -n "${RAYSUITE_PROJECT:-}" ]; then
        GPU_BUNDLE_PROJECT=$(cd "$RAYSUITE_PROJECT" && pwd) || return
    else
        GPU_BUNDLE_PROJECT=$(unpack_archive "$bundle/project.tar.gz" "$root") || return
    fi

    mkdir -p "$root/bin" "$packages/raysuite.dist-info"
    cp "$bundle/METADATA" "$packages/raysuite.dist-info/"
    printf '#!/bin/sh\nexec python3 -P -m raysuite "$@"\n' >"$root/bin/raysuite"
    chmod +x "$root/bin/raysuite"
    export PATH=$root/bin:$PATH
    export PYTHONPATH=$GPU_BUNDLE_PROJECT:$packages${PYTHONPATH:+:$PYTHONPATH}
    export PYTHONUNBUFFERED=1 HF_HUB_OFFLINE=1

    # In a read-only installation without bytecode, every Ray worker would compile torch again.
    unset PYTHONDONTWRITEBYTECODE
    local torch_directory
    torch_directory=$(python3 -c 'import importlib.util as util
print(util.find_spec("torch").submodule_search_locations[0])') || return
    if [ ! -d "$torch_directory/__pycache__" ] && [ ! -w "$torch_directory" ]; then
        export PYTHONPYCACHEPREFIX=$root/bytecode
    fi
}

activate_gpu_bundle
