from rlhf_jax.cli import main

main()
