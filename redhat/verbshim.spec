Name: verbshim
Version: 0.2.0
Release: 1%{?dist}
Summary: SRQ, XRC and reliable datagrams for RDMA adapters that lack them
Group: System/Libraries
License: BSD-2-Clause
Source0: %{name}-%{version}.tar.gz

BuildRequires: boost-devel
BuildRequires: cli11-devel
BuildRequires: cmake >= 3.20
BuildRequires: gcc-c++ >= 11
BuildRequires: json-devel
BuildRequires: pkgconfig(inih)
BuildRequires: pkgconfig(libibverbs)
BuildRequires: pkgconfig(libnl-route-3.0)
BuildRequires: pkgconfig(librdmacm)
Requires: libibverbs%{?_isa} >= 34

# The plugin is not a library to link.
%global __provides_exclude_from ^%{_libdir}/libibverbs/
%global _hardened_build 1

# Fedora and RHEL have these. An rpmbuild on another distribution does not.
%if %{undefined cmake_build}
%global cmake CXXFLAGS="%{optflags}" LDFLAGS="%{?build_ldflags}" cmake -S . -B rpm-build -DCMAKE_BUILD_TYPE=None -DCMAKE_INSTALL_PREFIX=%{_prefix} -DCMAKE_INSTALL_LIBDIR=%{_lib}
%global cmake_build cmake --build rpm-build %{?_smp_mflags}
%define cmake_install DESTDIR=%{buildroot} cmake --install rpm-build --strip
%endif

%description
A plugin for libibverbs that builds shared receive queues (SRQ), extended
reliable connections (XRC) and reliable datagrams out of plain RC queue pairs.
Programs are not changed or rebuilt, and there is no daemon.

Installing this package switches the plugin on. The verbshim command shows what
it does for each adapter, tests it, and shows the counters of running programs.

%prep
%autosetup

%build
%cmake -DBUILD_TESTING=OFF
%cmake_build

%install
%cmake_install
gzip -9n %{buildroot}%{_mandir}/man?/*
chmod 755 %{buildroot}%{_libdir}/libibverbs/*.so
# libibverbs reads every file in its folder, so an .rpmsave of the driver file would outlive the
# plugin and draw a warning in every program. A link leaves none.
mkdir -p %{buildroot}%{_datadir}/verbshim
mv %{buildroot}%{_sysconfdir}/libibverbs.d/verbshim.driver %{buildroot}%{_datadir}/verbshim/
ln -sr %{buildroot}%{_datadir}/verbshim/verbshim.driver %{buildroot}%{_sysconfdir}/libibverbs.d/
cp %{buildroot}%{_sysconfdir}/verbshim.conf %{buildroot}%{_datadir}/verbshim/

%files
%license LICENSE
%doc CHANGELOG.md README.md docs
%config(noreplace) %{_sysconfdir}/verbshim.conf
%{_sysconfdir}/libibverbs.d/verbshim.driver
%{_bindir}/verbshim
%{_libdir}/libibverbs/libverbshim-*.so
%{_datadir}/verbshim/
%{_datadir}/bash-completion/completions/verbshim
%{_mandir}/man1/verbshim.1*
%{_mandir}/man5/verbshim.conf.5*
%{_mandir}/man7/verbshim.7*

%changelog
* Tue Dec 29 2026 verbshim maintainers <maintainers@verbshim.example> - 0.2.0-1
- New release: see CHANGELOG.md.

* Fri Dec 25 2026 verbshim maintainers <maintainers@verbshim.example> - 0.1.0-1
- First release.
