#!/bin/bash
# Trains on all the nodes of a Slurm job, and requeues the job until the run is finished. See docs/cluster.md.
#
#     sbatch examples/train.sbatch config.yaml trainer.dp=32
#
# Submit it with syncline's environment active. Options given to sbatch win over these:
#SBATCH --job-name=syncline
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=4:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

: "${1:?Give a config: sbatch train.sbatch CONFIG [KEY.PATH=VALUE]...}"
OUT_OF_TIME=75 # the run has saved, and has steps left
PORT=$((20000 + SLURM_JOB_ID % 10000)) # clear of the ports that Ray gives its workers
START_S=600

job=$SLURM_JOB_ID
if [[ -n ${SLURM_ARRAY_JOB_ID:-} ]]; then # one task has the array's own id, which would name them all
    job=${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID
fi
# The run stops in time for this. Older releases of Slurm don't set it.
: "${SLURM_JOB_END_TIME:=$(SLURM_TIME_FORMAT=%s squeue --noheader --jobs="$job" --format=%e)}"
export SLURM_JOB_END_TIME

cluster=()
if ((SLURM_JOB_NUM_NODES > 1)); then
    head=$SLURMD_NODENAME
    others=$((SLURM_JOB_NUM_NODES - 1))
    RAY_AUTH_TOKEN=$(od -An -N32 -tx1 /dev/urandom | tr -d ' \n') # this job's own, and in no file
    export RAY_AUTH_TOKEN RAY_AUTH_MODE=token
    export RAY_TMPDIR=${RAY_TMPDIR:-/tmp/ray-$UID} # Ray fails on what another user's job has left in /tmp/ray

    # Ray must outlast Slurm's SIGTERM for the run to save. Signalling srun ends it all the same.
    deaf='import os, signal, sys
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM, signal.SIGUSR1])
os.execvp(sys.argv[1], sys.argv[1:])'
    trap 'kill $(jobs -p) 2>/dev/null || true' EXIT
    step=(srun --overlap --export=ALL --cpu-bind=none)
    ray=(python3 -c "$deaf" ray start --block --disable-usage-stats)
    "${step[@]}" --nodes=1 --ntasks=1 --nodelist="$head" "${ray[@]}" --head --port=$PORT --include-dashboard=false &
    until (: </dev/tcp/"$head"/$PORT) 2>/dev/null; do
        if ! kill -0 $! 2>/dev/null || ((SECONDS > START_S)); then
            echo "Ray's head didn't come up at $head:$PORT." >&2
            exit 1
        fi
        sleep 0.2
    done
    "${step[@]}" --nodes=$others --ntasks=$others --exclude="$head" "${ray[@]}" --address="$head:$PORT" &
    cluster=(cluster.backend=ray "cluster.address=$head:$PORT" "cluster.wait_s=$START_S")
fi

syncline train "$@" ${cluster[@]+"${cluster[@]}"} &
run=$!
# Slurm signals the script and not the run, which it kills as soon as the script has ended.
signals=0
trap 'signals=$((signals + 1)); kill -TERM $run 2>/dev/null || true' TERM USR1
seen=-1
while ((seen < signals)); do # a signal ends the wait
    seen=$signals status=0
    wait $run || status=$?
done
if ((status == OUT_OF_TIME && !signals)); then # a job that was cancelled stays so
    scontrol requeue "$job"
fi
exit $status
