from odearena.cli.main import main

raise SystemExit(main())
