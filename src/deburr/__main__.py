from deburr.cli.main import main

main()
