import sys

from koordui.cli import main

sys.exit(main())
