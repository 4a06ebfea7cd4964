from navgpt_lite.cli import main

raise SystemExit(main())
