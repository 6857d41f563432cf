from puna.cli import main

main()
