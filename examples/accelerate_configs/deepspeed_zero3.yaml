# ZeRO stage 3: the optimizer's state, the gradients and the weights are sharded.
# Set num_processes to the number of GPUs, and an offload device to cpu to save GPU memory.
compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
num_machines: 1
machine_rank: 0
num_processes: 8
mixed_precision: bf16
use_cpu: false
deepspeed_config:
  zero_stage: 3
  deepspeed_multinode_launcher: standard
  offload_optimizer_device: none
  offload_param_device: none
