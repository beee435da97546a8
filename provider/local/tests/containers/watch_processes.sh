# Watches every process of its PID namespace until the file /tmp/stop exists, and prints what none may have: a way to
# the machine's file $MARKER, or a capability that this container lacks.
capabilities() {
    found=0
    while read -r key value; do
        if [ "$key" = CapPrm: ]; then found=0x$value; break; fi
    done <"$1/status"
}
report() {
    case "$seen" in *"$1"*) ;; *) seen="$seen $1"; echo "$1" ;; esac
}
capabilities /proc/self
own=$found
up=../../../../../../../../../../../..
echo watching
until [ -e /tmp/stop ]; do
    for process in /proc/[0-9]*; do
        [ -e "$process/root$MARKER" ] && report root
        [ -e "$process/cwd/$up$MARKER" ] && report cwd
        for fd in "$process"/fd/*; do
            [ -e "$fd/$up$MARKER" ] && report descriptor
        done
        capabilities "$process"
        [ $((found & ~own)) = 0 ] || report capabilities
    done
done 2>/dev/null
echo done
