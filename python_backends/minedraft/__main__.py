from minedraft.cli.main import main

raise SystemExit(main())
