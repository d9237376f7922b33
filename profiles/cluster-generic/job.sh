# Runs on the node before each job. submit.py sets `granted` to the GPUs that Grid Engine gave it, if any.

# Grid Engine names a job's cards as its site does ("0 1", "gpu0 gpu1", or UUIDs), but hides no other job's.
# A mask that the site has set stands. So does a cgroup that shows the job's cards alone, and numbers them from 0.
if [ -n "$granted" ] && [ -z "${CUDA_VISIBLE_DEVICES:-}" ]; then
  shown=$(nvidia-smi -L 2>/dev/null | grep -c '^GPU ')
  mask='' count=0
  for card in $granted; do
    case $card in
      GPU-*-* | MIG-*) ;;
      *[0-9]) card=${card##*[!0-9]} ;;
      *)
        echo "error: Grid Engine granted the GPU '$card', which has no number. Translate it in the profile's job.sh." >&2
        exit 1
        ;;
    esac
    mask=${mask:+$mask,}$card count=$((count + 1))
  done
  if [ "$shown" -ne "$count" ]; then
    export CUDA_VISIBLE_DEVICES="$mask"
  fi
fi

# These reach a container even under --cleanenv.
if [ -n "${CUDA_VISIBLE_DEVICES:-}" ]; then
  export APPTAINERENV_CUDA_VISIBLE_DEVICES="$CUDA_VISIBLE_DEVICES"
  export SINGULARITYENV_CUDA_VISIBLE_DEVICES="$CUDA_VISIBLE_DEVICES"
fi
