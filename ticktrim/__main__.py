from ticktrim.cli.main import main

main()
