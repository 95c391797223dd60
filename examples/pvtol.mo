model PVTOL "A planar VTOL aircraft, driven by thrust and moment"
  parameter Real m = 2.496 "Mass, kg";
  parameter Real J = 0.0344 "Moment of inertia, kg m2";
  parameter Real g = 9.80665 "Gravity, m/s2";
  input Real T "Thrust along the body's axis, N";
  input Real M "Moment, N m";
  Real x(start = 0, fixed = true);
  Real z(start = 0, fixed = true);
  Real theta(start = 0, fixed = true);
  Real x_dot(start = 0, fixed = true);
  Real z_dot(start = 0, fixed = true);
  Real theta_dot(start = 0, fixed = true);
equation
  der(x) = x_dot;
  der(z) = z_dot;
  der(theta) = theta_dot;
  m * der(x_dot) = -T * sin(theta);
  m * der(z_dot) = T * cos(theta) - m * g;
  J * der(theta_dot) = M;
end PVTOL;
