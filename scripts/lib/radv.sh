# shellcheck shell=bash
# AMD's Linux driver (RADV) over Mesa's stub of its kernel device. It compiles for any Radeon, and runs nothing.

RADV=$TOOLS/radv
RADV_LIBRARIES=$RADV/usr/lib/x86_64-linux-gnu

can_have_radv() { [[ $(uname -m) == x86_64 ]] && grep -qsx VERSION_CODENAME=bookworm /etc/os-release; }

# Unpacks Mesa from Debian 12's backports, with the libraries that the system lacks for it. The system's own packages
# and lists stay as they are.
need_radv() {
    [[ -f $RADV/unpacked ]] && return
    local mirror work package
    # shellcheck disable=SC2016 # apt expands this.
    mirror=$(apt-get indextargets --no-release-info --format '$(REPO_URI)' 'Release: bookworm' | sed -n 1p)
    work=$RADV/apt
    mkdir -p "$work"/{lists,archives}/partial
    printf 'deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] %s %s main\n' \
        "$mirror" bookworm "$mirror" bookworm-backports >"$work/sources.list"
    local apt=(apt-get -qq -o "Dir::Etc::SourceList=$work/sources.list" -o Dir::Etc::SourceParts=/dev/null
        -o "Dir::State::Lists=$work/lists" -o "Dir::Cache=$work" -o Debug::NoLocking=1 -o "APT::Sandbox::User=$(id -un)")
    say "Unpacking with apt, in $RADV: mesa-vulkan-drivers mesa-drm-shim"
    aside "${apt[@]}" update
    aside "${apt[@]}" install --download-only --reinstall --no-install-recommends --target-release bookworm-backports \
        mesa-vulkan-drivers mesa-drm-shim libdrm2 libdrm-amdgpu1
    for package in "$work"/archives/*.deb; do dpkg -x "$package" "$RADV"; done
    rm -r "$work"
    touch "$RADV/unpacked"
}

# on_radeon CHIP COMMAND...: runs it with that chip, such as navi21, as the only Vulkan device.
on_radeon() {
    env AMDGPU_GPU_ID="$1" VK_DRIVER_FILES="$(echo "$RADV"/usr/share/vulkan/icd.d/radeon_icd*.json)" \
        LD_LIBRARY_PATH="$RADV_LIBRARIES${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}" \
        LD_PRELOAD="$RADV_LIBRARIES/libamdgpu_noop_drm_shim.so" MESA_SHADER_CACHE_DISABLE=true "${@:2}"
}
