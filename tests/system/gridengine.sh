#!/usr/bin/env bash
# Run a command beside a one-node Grid Engine with two pretend GPUs: gridengine.sh STATE_FOLDER COMMAND...
#
# As with slurm.sh, it has namespaces of its own, no network but loopback, and its daemons end with the command.
set -euo pipefail
if [ -z "${INSIDE_TEST_SGE:-}" ]; then
  INSIDE_TEST_SGE=1 exec unshare --net --mount --uts --pid --fork --kill-child --mount-proc bash "$0" "$@"
fi
state=$1
shift
programs=/usr/lib/gridengine defaults=/usr/share/gridengine
export SGE_ROOT=$state/root SGE_CELL=default SGE_QMASTER_PORT=6444 SGE_EXECD_PORT=6445
hostname node
ip link set lo up
ip address add 127.0.0.2/8 dev lo
mkdir -p "$SGE_ROOT/default/common" "$state"/spool/{spooldb,qmaster,execd}
printf '127.0.0.1 localhost\n127.0.0.2 node\n' >"$state/hosts"
mount --bind "$state/hosts" /etc/hosts
ln -s /var/lib/gridengine/{bin,lib,util,utilbin} "$SGE_ROOT"
echo node >"$SGE_ROOT/default/common/act_qmaster"
echo 'node localhost' >"$SGE_ROOT/default/common/host_aliases"

spool="s|/var/spool/gridengine|$state/spool|"
sed "$spool; s/sgeadmin/none/" $defaults/default-bootstrap >"$SGE_ROOT/default/common/bootstrap"
sed -E "$spool; s/^(min_[ug]id).*/\1 0/" $defaults/default-configuration >"$state/configuration"

wait_until() {
  for _ in $(seq 120); do "$@" >/dev/null 2>&1 && return; sleep 0.5; done
  echo "gave up waiting for: $*" >&2
  tail "$state"/spool/qmaster/messages "$state"/spool/execd/*/messages >&2
  exit 1
}
# change SHOW LOAD SCRIPT: pass an object of qconf's through sed.
change() {
  qconf $1 | sed -E "$3" >"$state/object"
  qconf "$2" "$state/object"
}
{
  $programs/spoolinit berkeleydb libspoolb "$state/spool/spooldb" init
  $programs/spooldefaults configuration "$state/configuration"
  $programs/spooldefaults complexes $defaults/util/resources/centry
  $programs/spooldefaults usersets $defaults/util/resources/usersets
  $programs/spooldefaults managers root
  sge_qmaster
  wait_until qconf -sh
  qconf -as node
  qconf -Ap $defaults/util/resources/pe/smp
  change -sc -Mc '$a gpu gpu INT <= YES YES 0 0'
  change -ssconf -Msconf 's/^(schedule_interval).*/\1 0:0:1/'
  sge_execd
  wait_until qconf -se node
  qconf -mattr exechost complex_values gpu=2 node
  change -sq -Aq 's/^(qname).*/\1 main/; s/^(hostlist).*/\1 node/; s/^(slots).*/\1 8/; s/^(pe_list).*/\1 smp/
    s/^(load_thresholds).*/\1 NONE/'
} >"$state/setup.log"

"$@"
