# What the rig's scripts share. They source this file.
sources=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
rig=${DEVSHIM_RIG:-${XDG_CACHE_HOME:-$HOME/.cache}/devshim-rig}
wine=/usr/lib/wine/wine64

export WINEPREFIX=$rig/wine WINELOADER=$wine WINESERVER=/usr/lib/wine/wineserver64 WINEDEBUG=${WINEDEBUG:--all}
export WINEPATH="Z:$rig/python;Z:$rig/python/Scripts;Z:$rig/python/Library/bin"
# Wine's own C++ runtime corrupts an exception that leaves a backward pass, so Microsoft's is preferred.
# So is its C runtime, since Wine's lacks functions that SciPy calls.
# The debugger is off, so that a crash ends the process.
export WINEDLLOVERRIDES='dxcore,d3dcompiler_47=n;msvcp140,vcruntime140,vcruntime140_1,ucrtbase=n,b;winedbg.exe,winemenubuilder.exe,mscoree,mshtml='
# Each stat would ask the mount manager's process for the volume, which slows imports by half.
WINEDLLOVERRIDES+=';mountmgr.sys='
export VK_DRIVER_FILES=/usr/share/vulkan/icd.d/lvp_icd.json MESA_SHADER_CACHE_DIR=$rig/shaders LC_ALL=C.UTF-8

# A private mount namespace shows the command the rig's /usr, and every other folder of the host's.
enter_debian=(unshare --mount)
((EUID == 0)) || enter_debian+=(--map-root-user)
enter_debian+=(sh -c 'mount --bind "$0" /usr && PATH=/usr/bin exec "$@"' "$rig/debian/usr")
in_debian() { "${enter_debian[@]}" "$@"; }

x_server_runs() { [[ -s $rig/x.pid ]] && grep -qs Xvfb "/proc/$(<"$rig/x.pid")/cmdline"; }

# Wine finds its GPUs through an X server. The servers get none of the caller's pipes, which they would keep open.
start_servers() {
    (
        flock 8
        x_server_runs && exit
        rm -f "$rig/x.display"
        setsid "${enter_debian[@]}" Xvfb -displayfd 1 -noreset -nolisten tcp -screen 0 320x240x24 \
            </dev/null >"$rig/x.display" 2>"$rig/x.log" 8>&- &
        echo $! >"$rig/x.pid"
        until [[ -s $rig/x.display ]]; do
            kill -0 $! 2>/dev/null || { cat "$rig/x.log" >&2; exit 1; }
            sleep 0.1
        done
        mkdir -p "$WINEPREFIX"
        exec </dev/null &>"$rig/wine.log"
        export DISPLAY=:$(<"$rig/x.display")
        in_debian "$WINESERVER" --persistent 8>&-
        in_debian "$wine" wineboot 8>&-
    ) 8>"$rig/lock"
    export DISPLAY=:$(<"$rig/x.display")
}
