from betahat.cli import main

main()
