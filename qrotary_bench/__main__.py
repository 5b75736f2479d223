from qrotary_bench.cli.main import main

main()
