"""Control mode: where no koord-manager runs, koordui writes what it computes."""
