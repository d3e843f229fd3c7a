# Two GPUs share each row. With more GPUs, keep num_processes equal to sp_size times dp_replicate_size.
compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
num_machines: 1
num_processes: 2
mixed_precision: bf16
deepspeed_config:
  zero_stage: 2
  gradient_accumulation_steps: auto
parallelism_config:
  parallelism_config_sp_size: 2
  parallelism_config_dp_replicate_size: 1
  parallelism_config_sp_backend: deepspeed
  parallelism_config_sp_seq_length_is_variable: true
  parallelism_config_sp_attn_implementation: sdpa
