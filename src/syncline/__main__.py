from syncline.cli.main import main

main()
