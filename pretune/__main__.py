from pretune.cli import main

main()
