from hbmtop.cli.main import main

main()
